// Giving halts and lifts. Each is shown in a dialog first, and no second tap can give one.

import { $, SECOND_TAP, element, folded, setText } from "./dom.js";
import { loadDetails, post } from "./server.js";
import { may, onChange, state, update } from "./state.js";
import { covers, nameOf, overlaps, plural, survivorOf, termsOf, timeOf, whom } from "./words.js";

const dialog = $("order-dialog");
let proposal = null;
let armedAt = 0;

function propose(asked) {
  proposal = asked;
  $("order-form").reset();
  setText($("order-title"), asked.title);
  setText($("order-confirm"), asked.action);
  showFacts(asked.facts);
  $("order-reason-label").hidden = !asked.asksReason;
  $("order-sure-label").hidden = !asked.isForEveryone;
  $("order-confirm").disabled = true;
  dialog.showModal();
  armedAt = performance.now() + SECOND_TAP;
  setTimeout(arm, SECOND_TAP + 20);
}

function arm() {
  $("order-confirm").disabled = performance.now() < armedAt || (proposal?.isForEveryone && !$("order-sure").checked);
}

function showFacts(lines) {
  $("order-facts").replaceChildren(...lines.filter(Boolean).map(folded));
}

const standing = () => state.status?.halts ?? [];
const describe = (halt) => `the halt of ${whom(halt)}, given ${termsOf(halt)}${halt.reason ? ` (${halt.reason})` : ""}`;

export async function proposeHalt(terms, { asksReason = false } = {}) {
  const replaced = standing().find((halt) => halt.halt === terms.replaces);
  const end = terms.expires_at ? `until ${timeOf(terms.expires_at)}` : terms.actor.startsWith("task://") ? "for a day" : "until it is lifted";
  const facts = [
    `It lasts ${terms.duration ? `for ${terms.duration}` : end}.`,
    replaced && replaced.scope !== "global" && `It stops ${replaced.scope.replaceAll("-", " ")}.`,
    terms.approvals > 1 && `Lifting it takes ${terms.approvals} different keys.`,
    replaced && `Once it stands, this is lifted: ${describe(replaced)}.`,
    ...standing().filter((halt) => halt !== replaced && covers(halt, terms.actor)).map((halt) => `Already covered by ${describe(halt)}.`),
  ];
  const target = whom({ actor: terms.actor, exempt: terms.exempt_agents });
  const title = `Halt ${target}${replaced ? `, and LIFT the halt of ${whom(replaced)}` : ""}?`;
  const action = replaced ? "Give the halt and lift the old one" : "Give the halt";
  const asked = { verb: "halt", terms, title, action, asksReason, isForEveryone: terms.actor === "*" };
  propose({ ...asked, facts: [may("view") && "Finding out what it would hit…", ...facts] });
  if (!may("view")) return;
  const shown = proposal;
  const hit = await post("halt", { ...terms, dry_run: true }).then(preview, (error) => [`No preview: ${error.message}`]);
  if (proposal === shown) showFacts([...hit, ...facts]);
}

function preview({ notice, not_known: notKnown, total, callers, services, notes }) {
  const names = callers.slice(0, 5).map((each) => nameOf(each.actor)).join(", ");
  return [
    notice && `Warning: ${notice}`,
    notKnown && `NOT KNOWN: ${notKnown}.`,
    `It would stop ${plural(total, "running task")}.`,
    callers.length > 0 && `It would refuse ${plural(callers.length, "recent caller")}: ${names}${callers.length > 5 ? " and others" : ""}.`,
    services.length > 0 && `They use ${services.slice(0, 5).map(nameOf).join(", ")}.`,
    ...notes.map((note) => `Note: ${note}.`),
  ];
}

export function proposeLift(halt) {
  const others = standing().filter((other) => other.halt !== halt.halt && overlaps(other, halt.actor));
  const missing = halt.approvals - halt.approved_by.length - 1;
  const facts = [
    `This ends only ${describe(halt)}.`,
    missing > 0 && `It stays until ${plural(missing, "more key")} approve. All of this console's tokens count as one key.`,
    ...others.slice(0, 5).map((other) => `Still standing after it: ${describe(other)}.`),
    others.length === 0 && missing <= 0 && "The work resumes at once.",
  ];
  const actor = halt.source === "demerzel" ? "*" : halt.halt;
  const action = missing > 0 ? "Approve the lift" : "Lift the halt";
  propose({ verb: "lift", terms: { actor }, title: `Lift the halt of ${whom(halt)}?`, action, facts, asksReason: true });
}

export function startReplacing(halt) {
  $("halt-form").reset();
  $("actor").value = halt.actor;
  $("exempt").value = halt.exempt.join(", ");
  $("approvals").value = halt.approvals;
  $("reason").value = halt.reason ?? "";
  update({ replacing: halt.halt });
  $("exempt").focus();
}

const beingReplaced = () => standing().find((halt) => halt.halt === state.replacing);

function proposeFromForm(typed) {
  const [actor, duration, old] = [typed.trim(), $("duration").value || null, beingReplaced()];
  // A halt of someone else is a new halt, and must not lift the one that was being changed.
  const kept = old && overlaps(old, actor) && {
    replaces: old.halt,
    scope: old.scope,
    expires_at: duration ? null : old.expires_at,
    caller: actor === old.actor ? old.caller : null,
  };
  proposeHalt({
    actor,
    duration,
    reason: $("reason").value || null,
    exempt_agents: $("exempt").value.split(/[\s,]+/).filter(Boolean),
    approvals: Number($("approvals").value) || 1,
    ...kept,
  });
}

async function give({ verb, terms, asksReason }) {
  const order = { verb, isSending: true };
  const typed = formText();
  update({ order });
  try {
    order.result = await post(verb, asksReason ? { ...terms, reason: $("order-reason").value || null } : terms);
    order.after = state.status;
    // The next halt may already be half typed.
    if (verb === "halt" && !asksReason && formText() === typed) clearForm();
  } catch (error) {
    order.error = error;
  }
  order.isSending = false;
  update();
  loadDetails();
  if (state.order === order) $("outcome").scrollIntoView({ block: "nearest" });
}

const formText = () => [...$("halt-form").elements].map((field) => field.value).join();

function clearForm() {
  $("halt-form").reset();
  update({ replacing: null });
}

// Drawn from the live status, so that it never says what is no longer true.
function outcomeOf({ verb, isSending, error, result, after }) {
  if (isSending) return ["", `Sending the ${verb}…`];
  if (error?.status === 409 && (verb === "lift" || error.message.includes(" is already halted by "))) return ["warn", "Nothing was changed.", error.message];
  if (error?.isDefinite) return ["bad", `The ${verb} was NOT given.`, error.message];
  if (error) return ["bad", `It is NOT KNOWN whether the ${verb} was given.`, error.message, "Give it again, which is safe, or use the command."];
  if (verb === "lift") {
    const halts = may("view") && state.status !== after ? standing().filter((halt) => covers(halt, result.actor)) : result.still_halted_by;
    const title = result.status === "pending" ? "Your approval was recorded" : `A halt of ${nameOf(result.actor)} was lifted`;
    const still = halts.map((halt) => (halt.actor ? `It is halted by ${describe(halt)}.` : "It is still halted."));
    return [still.length ? "warn" : "", `${title} at ${timeOf(result.issued_at)}.`, ...still];
  }
  const live = standing().find((halt) => halt.halt === result.halt);
  if (!live && may("view") && state.status !== after) return ["", `Your halt of ${whom(result)} has since ended.`];
  const { confirmed, tasks, survivors = [], notes = [] } = result.enforcement;
  const isStopped = live ? live.state === "stopped" && state.isConnected : confirmed;
  return [
    !isStopped || result.notice ? "warn" : live ? "good" : "",
    `Halt of ${whom(result)} given, and ${isStopped ? "" : "NOT "}confirmed.`,
    result.notice && `Warning: ${result.notice}`,
    `Given at ${timeOf(result.issued_at)}, until ${result.expires_at ? timeOf(result.expires_at) : "it is lifted"}.`,
    result.reason,
    `Within a second it had stopped ${plural(tasks.stopped, "running task")}.`,
    ...(live ? [] : survivors.slice(0, 5).map(survivorOf)),
    ...notes.map((note) => `Note: ${note}.`),
  ];
}

onChange(() => {
  const card = $("outcome");
  const [tone, title, ...lines] = state.order ? outcomeOf(state.order) : [];
  const drawn = element("div", "", element("strong", "", title), ...lines.filter(Boolean).map(folded));
  card.hidden = !state.order;
  card.className = `card ${tone}`;
  if (card.textContent !== drawn.textContent) card.replaceChildren(drawn);
  const old = beingReplaced();
  setText($("halt-title"), old ? `Replace the halt of ${nameOf(old.actor)}, with no gap` : "Give a halt");
  setText($("duration").options[0], old?.expires_at ? "as before" : "when lifted");
  $("keep-halt").hidden = !old;
  $("halt-all").hidden = Boolean(old);
  $("halt-actor").disabled = $("halt-all").disabled = !may("halt");
  if (!state.me) {
    dialog.close();
    $("halt-form").reset();
  }
});

$("halt-form").addEventListener("submit", (event) => {
  event.preventDefault();
  proposeFromForm($("actor").value);
});
$("halt-all").addEventListener("click", () => proposeFromForm("*"));
$("keep-halt").addEventListener("click", clearForm);
$("order-sure").addEventListener("change", arm);
$("order-cancel").addEventListener("click", () => dialog.close());
$("order-form").addEventListener("submit", (event) => {
  event.preventDefault();
  const asked = proposal;
  if (!asked || $("order-confirm").disabled) return;
  proposal = null;
  dialog.close();
  give(asked);
});
// The second tap of a double tap would land on whatever has taken the first one's place.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button, a, input[type=checkbox], label.check")) {
    event.preventDefault();
    event.stopPropagation();
  }
}, { capture: true });
