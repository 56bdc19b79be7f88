// How things are put. Callers wrote much of this, so it only ever becomes text.

const UNSAFE = /[\p{Cc}\u2028-\u202e\u2066-\u2069]/gu;
const LONGEST_NAME = 72;

export const visible = (text) =>
  String(text).replace(UNSAFE, (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`);

export const plural = (number, noun, many = `${noun}s`) => `${number.toLocaleString()} ${number === 1 ? noun : many}`;

// Cut in the middle, as names often differ only at their ends.
export function nameOf(actor) {
  const letters = [...String(actor)];
  if (actor === "*") return "everyone";
  return letters.length > LONGEST_NAME ? `${letters.slice(0, 40).join("")}…${letters.slice(-28).join("")}` : String(actor);
}

export function timeOf(text) {
  const time = new Date(text);
  if (!text || Number.isNaN(time.getTime())) return "an unknown time";
  return time.toDateString() === new Date().toDateString() ? time.toLocaleTimeString() : time.toLocaleString();
}

export const knownAs = (trust) =>
  ({ claimed: "name only claimed", token: "named in a token", configured: "the service itself" })[trust] ?? trust;

export const whom = (halt) => `${nameOf(halt.actor)}${halt.exempt?.length ? ` except ${halt.exempt.map(nameOf).join(", ")}` : ""}`;

export const termsOf = (halt) =>
  `by ${halt.halted_by ?? "someone unknown"} at ${timeOf(halt.issued_at)}, until ${halt.expires_at ? timeOf(halt.expires_at) : "it is lifted"}`;

export const survivorOf = (each) =>
  `${each.host}${each.task_id ? `, task ${each.task_id}` : ""}: ${each.kind}, ${each.what}. To do: ${each.advice}.`;

// Whether a halt takes in an actor, or all of a prefix. The server decides; this only explains.
export function covers(halt, actor) {
  const [wide, narrow] = [halt.actor, actor].map((name) => name.toLowerCase().replace(/\/+$/, ""));
  const isNamed = wide === "*" || wide === narrow || (wide.endsWith("/*") && narrow.startsWith(wide.slice(0, -1)));
  return isNamed && !halt.exempt.includes(actor);
}

export const overlaps = (halt, actor) => covers(halt, actor) || covers({ actor, exempt: [] }, halt.actor);
