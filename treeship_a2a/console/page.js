"use strict";

const BUCKET_MS = 10_000;
const BUCKETS = 60;
const FEED_LENGTH = 50;
const ROWS_SHOWN = 200;
// The server sends its status at least every few seconds.
const SILENCE_MS = 8000;

const $ = (id) => document.getElementById(id);
// Per path, as one origin can mount several consoles.
const tokenSlot = `treeship-a2a token ${location.pathname}`;
const state = { rights: [], counts: new Map(), feed: [], countedFrom: null, clockOffset: 0 };
let stream = null;
let actorToLift = null;

// Everything that callers wrote goes through here, as text, with direction marks spelled out.
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean).map((child) => (child instanceof Node ? child : visible(child))));
  return node;
}

function visible(text) {
  return String(text).replace(/[\p{Cc}\p{Cf}]/gu, (char) => `\\u${char.codePointAt(0).toString(16).padStart(4, "0")}`);
}

function button(label, className, key, onClick, description) {
  const node = element("button", className, label);
  node.type = "button";
  node.dataset.key = key;
  if (description) node.setAttribute("aria-label", visible(description));
  node.addEventListener("click", onClick);
  return node;
}

// Redraws only on a change and keeps the focus, so that live updates do not fight the keyboard.
function redraw(id, data, build) {
  const list = $(id);
  const fingerprint = JSON.stringify(data);
  if (list.drawn === fingerprint) return;
  list.drawn = fingerprint;
  const focused = list.contains(document.activeElement) && document.activeElement.dataset.key;
  list.replaceChildren(...build(data));
  if (focused) [...list.querySelectorAll("button")].find((each) => each.dataset.key === focused)?.focus();
}

function showBanner(id, tone, text) {
  $(id).className = `banner ${tone}`;
  if ($(id).textContent !== visible(text)) $(id).textContent = visible(text);
}

const plural = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
const row = (title, details, ...rest) =>
  element("li", "", element("div", "", element("strong", "", title), ...details.filter(Boolean).map((line) => element("p", "hint", line))), ...rest);
const emptyRow = (text) => element("li", "hint", text);
const nameOf = (actor) => (actor === "*" ? "everyone (*)" : actor);

function timeOf(text) {
  const time = new Date(text);
  return time.toDateString() === new Date().toDateString() ? time.toLocaleTimeString() : time.toLocaleString();
}

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem(tokenSlot)}`, "Content-Type": "application/json" };
  const response = await fetch(`api/${path}`, { ...options, headers });
  if (response.status === 401) signOut("That token is unknown or was revoked.");
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  // A proxy's error does not say whether the order got through; ours does.
  throw Object.assign(new Error(body.error ?? `HTTP ${response.status}`), { definite: body.status === "error" && response.status < 500 });
}

async function giveOrder(verb, terms) {
  const outcome = $("outcome");
  const show = (tone, title, lines = []) => {
    outcome.hidden = false;
    outcome.className = `card ${tone}`;
    outcome.replaceChildren(element("strong", "", title), ...lines.map((line) => element("p", "", line)));
  };
  show("", `Sending the ${verb}…`);
  try {
    const options = { method: "POST", body: JSON.stringify(terms), signal: AbortSignal.timeout(30_000) };
    const result = await (await request(verb, options)).json();
    const effect = result.enforcement ?? { confirmed: true };
    const lines = [...describeEffect(verb, effect), ...(result.still_halted_by ?? []).map((other) => `Still halted by ${other.actor ?? other.halt}.`)];
    show(effect.confirmed ? "good" : "warn", `${verb === "halt" ? "Halt" : "Lift"} of ${nameOf(result.actor)} recorded.`, lines);
  } catch (error) {
    show("bad", error.definite ? `The ${verb} was NOT given.` : `The ${verb} may NOT have been given.`, [error.message]);
  }
  outcome.scrollIntoView({ block: "nearest" });
}

function describeEffect(verb, { enforcing, lagging, tasks, survivors = [], notes = [] }) {
  if (!tasks) return [];
  return [
    `${plural(enforcing, "gate")} confirmed, ${lagging} lagging.`,
    verb === "halt" && `${plural(tasks.stopped, "running task")} stopped.`,
    tasks.stopping > 0 && `${plural(tasks.stopping, "task")} still stopping.`,
    tasks.ignored > 0 && `${plural(tasks.ignored, "task")} NOT stopped.`,
    ...survivors.slice(0, 20).map((each) => `Survivor on ${each.host}${each.task_id ? `, task ${each.task_id}` : ""}: ${each.kind}, ${each.what}; ${each.advice}.`),
    ...notes.map((note) => `Note: ${note}.`),
  ].filter(Boolean);
}

function halt(actor) {
  return giveOrder("halt", { actor, reason: $("reason").value || null, duration: $("duration").value || null });
}

function confirmLift(actor) {
  actorToLift = actor;
  $("lift-actor").textContent = visible(nameOf(actor));
  $("lift-reason").value = "";
  $("lift-dialog").showModal();
}

function drawStatus(status) {
  state.clockOffset = Date.parse(status.now) - Date.now();
  drawHeadline(status);
  const warnings = [status.outage && `The halt check cannot run: ${status.outage}`, ...status.warnings].filter(Boolean);
  redraw("warnings", warnings, (lines) => lines.map((line) => element("li", "banner warn", line)));
  const halts = status.halts.toReversed().map((each) => ({ ...each, toEnd: status.to_end[each.halt] }));
  redraw("halts", halts, (all) => limited(all, haltRow, "Nothing is halted."));
  const gates = [...status.vanished.map((gate) => ({ ...gate, vanished: true })), ...status.gates].map(gateFacts);
  gates.sort((a, b) => (a.tone === "good") - (b.tone === "good"));
  redraw("gates", gates, (all) => limited(all, gateRow, "No gate is running on this workspace."));
  const callers = [...new Set(status.callers.map((caller) => caller.actor))];
  redraw("callers", callers.toSorted(), (all) => all.map((actor) => new Option(visible(actor), actor)));
  redraw("recent", callers.slice(0, 8).sort(), (all) => all.map(callerChip));
  drawPlot();
}

function limited(items, build, whenEmpty) {
  const more = items.length - ROWS_SHOWN;
  const last = items.length === 0 ? [emptyRow(whenEmpty)] : more > 0 ? [emptyRow(`and ${more} more`)] : [];
  return [...items.slice(0, ROWS_SHOWN).map(build), ...last];
}

function drawHeadline({ halts, gates, outage }) {
  const current = gates.filter((gate) => gate.current).length;
  const fleet = gates.length ? `${current} of ${plural(gates.length, "gate")} up to date` : "no gate is running";
  const everyone = halts.some((each) => each.actor === "*" && each.scope === "global" && !each.exempt.length);
  if (halts.length) showBanner("headline", "bad", `${everyone ? "Everyone is halted" : `${plural(halts.length, "halt")} standing`} · ${fleet}`);
  else if (outage) showBanner("headline", "warn", `The halts cannot be read · ${fleet}`);
  else showBanner("headline", gates.length ? "good" : "warn", `Nothing is halted · ${fleet}`);
}

function haltRow(each) {
  const source = each.source === "ledger" ? "" : ` · ${each.source}${each.signed ? "" : " (unsigned)"}`;
  const canEnd = ["ledger", "demerzel"].includes(each.source);
  const details = [
    each.reason,
    `by ${each.halted_by ?? "unknown"} at ${timeOf(each.issued_at)}, until ${each.expires_at ? timeOf(each.expires_at) : "lifted"}${source}`,
    each.scope !== "global" && `scope: ${each.scope}`,
    each.exempt.length > 0 && `except ${each.exempt.join(", ")}`,
    each.approvals > 1 && `${each.approved_by.length} of ${each.approvals} approvals to lift${each.approved_by.map((one) => `; ${one.by} (key ${one.key_name})`).join("")}`,
    each.warning,
    !canEnd && `to end it: ${each.toEnd}`,
  ];
  const lift = canEnd && state.rights.includes("lift") && button("Lift", "", each.halt, () => confirmLift(each.actor), `Lift ${nameOf(each.actor)}`);
  return row(nameOf(each.actor), details, lift);
}

function gateFacts(gate) {
  const [tone, label] = gate.vanished ? ["bad", "vanished"]
    : !gate.verified ? ["warn", "unverified"]
    : gate.outage ? ["bad", "cannot check"]
    : gate.current ? ["good", "enforcing"]
    : ["warn", "lagging"];
  const callers = gate.identity === "claimed" ? "callers only claimed" : "callers authenticated";
  const details = [`${gate.host} · pid ${gate.pid} · ${gate.running} running`, `${gate.coverage.join(", ")} · ${callers}`, gate.outage, gate.receipts_failing && `no receipts: ${gate.receipts_failing}`];
  return { title: gate.agent ?? gate.host, details, tone, label };
}

const gateRow = ({ title, details, tone, label }) => row(title, details, element("span", `tag ${tone}`, label));

function callerChip(actor) {
  return button(actor, "", actor, () => {
    $("actor").value = actor;
    $("reason").focus();
  });
}

function drawRefusals({ reset, latest, counts, counted_from: countedFrom }) {
  if (reset) Object.assign(state, { counts: new Map(), feed: [], countedFrom: null });
  state.countedFrom = countedFrom ?? state.countedFrom;
  for (const [start, count] of Object.entries(counts)) {
    const bucket = Date.parse(start) / BUCKET_MS;
    state.counts.set(bucket, (state.counts.get(bucket) ?? 0) + count);
  }
  state.feed = [...latest, ...state.feed].slice(0, FEED_LENGTH);
  redraw("feed", state.feed, (all) => limited(all, receiptRow, "No refusals yet."));
  drawPlot();
}

function drawPlot() {
  const first = Math.floor((Date.now() + state.clockOffset) / BUCKET_MS) - BUCKETS + 1;
  for (const bucket of state.counts.keys()) if (bucket < first) state.counts.delete(bucket);
  const counts = Array.from({ length: BUCKETS }, (_, index) => state.counts.get(first + index) ?? 0);
  const peak = Math.max(...counts);
  const isPartial = Date.parse(state.countedFrom) > first * BUCKET_MS;
  const total = plural(counts.reduce((sum, count) => sum + count), "refusal");
  $("plot-caption").textContent = `${isPartial ? `${total} counted since ${timeOf(state.countedFrom)}; more came before` : `${total} in the last 10 minutes`}. Tallest bar: ${peak.toLocaleString()} in 10 s.`;
  redraw("plot", counts, (all) => all.map((count, index) => {
    const bar = document.createElementNS($("plot").namespaceURI, "rect");
    const height = count && Math.max(2, (100 * count) / peak);
    for (const [name, value] of Object.entries({ x: index * 10 + 1, y: 100 - height, width: 8, height })) bar.setAttribute(name, value);
    return bar;
  }));
}

function receiptRow({ id, seq, timestamp, payload = {}, meta = {} }) {
  const what = `${timeOf(timestamp)} · at ${meta.stage}${meta.count ? ` · ${plural(meta.count, "refusal")} without a receipt` : ""}`;
  return row(payload.actor ?? "damaged record", [what], button("Receipt", "quiet", id, () => showReceipt(seq), `Receipt ${id}`));
}

async function showReceipt(seq) {
  showBanner("receipt-verdict", "", "Verifying…");
  $("receipt-fields").replaceChildren();
  $("receipt-dialog").showModal();
  try {
    const { verifies, problem, payload, meta, record, ...rest } = await (await request(`receipts/${seq}`)).json();
    showBanner("receipt-verdict", verifies ? "good" : "bad", verifies ? "Verifies under this workspace's root key" : `Does NOT verify: ${problem}`);
    const entries = [rest, payload, meta, { record }].flatMap((part) => Object.entries(part ?? {}));
    $("receipt-fields").replaceChildren(...entries.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", String(value))]));
  } catch (error) {
    showBanner("receipt-verdict", "warn", `Could not be checked: ${error.message}`);
  }
}

async function readEvents(connection) {
  let silence = setTimeout(() => connection.abort(), SILENCE_MS);
  const response = await request("events", { signal: connection.signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    clearTimeout(silence);
    silence = setTimeout(() => connection.abort(), SILENCE_MS);
    const frames = (pending + chunk.value).split(/\r?\n\r?\n/);
    pending = frames.pop();
    for (const frame of frames) {
      const [, name, data] = frame.match(/^event: (\w+)\r?\ndata: (.*)$/s) ?? [];
      ({ status: drawStatus, refusals: drawRefusals })[name]?.(JSON.parse(data));
      showConnected(true);
    }
  }
}

function showConnected(connected) {
  $("connection").hidden = connected;
  document.body.classList.toggle("stale", !connected);
}

async function connect() {
  stream?.abort();
  const connection = (stream = new AbortController());
  try {
    showConsole(await (await request("me", { signal: AbortSignal.timeout(SILENCE_MS) })).json());
    if (!state.rights.includes("view")) return showConnected(true);
    await readEvents(connection);
  } catch {
    // Every failure is a lost connection, and a sign-out has replaced `stream`.
  }
  if (stream !== connection) return;
  showConnected(false);
  setTimeout(() => stream === connection && connect(), 1000);
}

function showConsole({ name, usable_rights: rights }) {
  state.rights = rights;
  $("halts").drawn = null;
  $("who").textContent = visible(`${name} · ${rights.join(", ")}`);
  $("sign-in").hidden = true;
  $("console").hidden = $("sign-out").hidden = false;
  $("cannot-halt").hidden = rights.includes("halt");
  $("halt-actor").disabled = $("halt-all").disabled = !rights.includes("halt");
  for (const part of document.querySelectorAll(".viewed, #warnings")) part.hidden = !rights.includes("view");
  if (!rights.includes("view")) showBanner("headline", "warn", "This token may not view the halts.");
}

function signOut(message = "") {
  sessionStorage.removeItem(tokenSlot);
  stream?.abort();
  stream = null;
  showConnected(true);
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  $("console").hidden = $("sign-out").hidden = $("outcome").hidden = true;
  $("sign-in").hidden = false;
  $("who").textContent = $("token").value = "";
  $("sign-in-error").textContent = message;
  $("token").focus();
}

function signIn(token) {
  if (!/^[\w-]+$/.test(token)) return signOut("That does not look like a token.");
  sessionStorage.setItem(tokenSlot, token);
  connect();
}

function onSubmit(id, action) {
  $(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

function start() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) history.replaceState(null, "", location.pathname);
  const token = linked ?? sessionStorage.getItem(tokenSlot);
  if (token) signIn(token);
  else signOut();
}

onSubmit("sign-in", () => signIn($("token").value.trim()));
onSubmit("halt-form", () => halt($("actor").value));
onSubmit("lift-form", () => {
  $("lift-dialog").close();
  giveOrder("lift", { actor: actorToLift, reason: $("lift-reason").value || null });
});
$("halt-all").addEventListener("click", () => halt("*"));
$("lift-cancel").addEventListener("click", () => $("lift-dialog").close());
$("receipt-close").addEventListener("click", () => $("receipt-dialog").close());
$("sign-out").addEventListener("click", () => signOut());
addEventListener("hashchange", start);
start();
