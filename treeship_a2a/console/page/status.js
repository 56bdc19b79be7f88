// Is it stopped? The banner, the standing halts and the gates.

import { $, actorLink, button, drawList, element, folded, row, setText, tag } from "./dom.js";
import { proposeLift, startReplacing } from "./orders.js";
import { may, onChange, state } from "./state.js";
import { covers, nameOf, overlaps, plural, survivorOf, termsOf, visible } from "./words.js";

const ROWS_SHOWN = 200;
const TONES = { clear: "calm", stopped: "good", "not stopped": "bad", "not known": "warn" };

function verdict() {
  if (!state.isConnected) return { state: "not known", text: "NOT KNOWN: the console cannot be reached." };
  if (!may("view")) return { state: "not known", text: "This token may not see what is halted." };
  if (!state.status) return { text: "Reading the halts…" };
  const [{ actor }, { verdict: ofAll, halts }] = [state.place, state.status];
  if (!actor || ofAll.state !== "stopped" || halts.some((halt) => covers(halt, actor))) return ofAll;
  // Green above an actor's name would be read as about that actor.
  return { state: "clear", text: `${nameOf(actor)} is NOT halted. ${plural(halts.length, "other halt stands", "other halts stand")}.` };
}

const current = (id) => state.status.halts.find((halt) => halt.halt === id);

function haltRow(halt) {
  const canEnd = may("lift") && ["ledger", "demerzel"].includes(halt.source);
  const approvers = halt.approved_by.map((each) => `${each.by} (key ${each.key_name})`).join(", ");
  const details = [
    halt.exempt.length > 0 && element("p", "", `except ${halt.exempt.map(nameOf).join(", ")}`),
    folded(halt.reason),
    `${termsOf(halt)}${halt.source === "ledger" ? "" : `, from ${halt.source}${halt.signed ? "" : " (unsigned)"}`}`,
    halt.caller && `in the conversation of ${nameOf(halt.caller)}`,
    halt.scope !== "global" && `It stops ${halt.scope.replaceAll("-", " ")}.`,
    halt.approvals > 1 && `${halt.approved_by.length} of ${halt.approvals} approvals to lift${approvers && `: ${approvers}`}`,
    halt.warning ?? halt.note,
    !canEnd && halt.toEnd && `To end it: ${halt.toEnd}`,
  ];
  const name = nameOf(halt.actor);
  const actions = element("span", "stack", halt.state && tag(TONES[halt.state], halt.state),
    canEnd && button("Lift…", `Lift ${name}`, () => proposeLift(current(halt.halt))),
    canEnd && may("halt") && halt.source === "ledger" && button("Change…", `Change ${name}`, () => startReplacing(current(halt.halt))));
  return row(actorLink(halt.actor), details, actions);
}

function gateFacts(gate, isSilent) {
  const [tone, label] = gate.dead ? ["warn", "died"]
    : isSilent ? ["bad", "silent"]
    : !gate.verified ? ["warn", "unverified"]
    : gate.outage ? ["bad", "cannot check"]
    : state.status.outage ? ["warn", "not known"]
    : gate.current ? ["calm", "up to date"]
    : ["warn", "lagging"];
  const callers = gate.identity !== "claimed" ? "callers authenticated" : gate.callers.length ? "callers only claimed" : "no callers yet";
  const details = [
    `${gate.host}, pid ${gate.pid}, ${gate.running} running${isSilent ? " when last heard" : ""}, ${callers}`,
    isSilent && !gate.dead && "Kill it if it is frozen or cut off. If it is gone, run `gates forget` with its host.",
    gate.outage,
    gate.receipts_failing && `No receipts: ${gate.receipts_failing}`,
    gate.activity_failing && `No activity log: ${gate.activity_failing}`,
  ];
  return { key: gate.id, service: gate.agent, host: gate.host, details, tone, label };
}

const gateRow = (gate) => row(gate.service ? actorLink(gate.service) : gate.host, gate.details, tag(gate.tone, gate.label));
const lines = (texts) => [...new Set(texts)].map((text) => ({ key: text }));
const lineRow = ({ key }) => [element("p", "", key)];

function limited(items) {
  const more = items.length - ROWS_SHOWN;
  return more > 0 ? [...items.slice(0, ROWS_SHOWN), { key: "more", more }] : items;
}

const orMore = (build) => (item) => (item.more ? [element("p", "hint", `and ${plural(item.more, "other")}`)] : build(item));

onChange(() => {
  const { state: answer, text, survivors = [] } = verdict();
  const { halts = [], gates = [], vanished = [], warnings = [], callers = [], to_end: toEnd } = state.status ?? {};
  $("banner").className = `banner ${TONES[answer] ?? ""}`;
  setText($("headline"), text);
  drawList($("survivors"), lines(survivors.slice(0, 5).map(survivorOf)), lineRow);
  drawList($("warnings"), lines(warnings), lineRow);
  const cited = new Set(state.refusals.receipts?.map((receipt) => receipt.halt?.halt));
  const shown = halts.filter((halt) => !state.place.actor || overlaps(halt, state.place.actor) || cited.has(halt.halt)).toReversed();
  const rights = state.me?.usable_rights;
  drawList($("halts"), limited(shown.map((halt) => ({ ...halt, key: halt.halt, toEnd: toEnd[halt.halt], rights }))), orMore(haltRow));
  const facts = [...vanished.map((gate) => gateFacts(gate, true)), ...gates.map((gate) => gateFacts(gate, false))];
  drawList($("gates"), limited(facts.toSorted((a, b) => (a.tone === "calm") - (b.tone === "calm"))), orMore(gateRow));
  const names = [...new Set(callers.map((caller) => caller.actor))].sort();
  if ($("callers").names !== names.join()) $("callers").replaceChildren(...names.map((name) => new Option(visible(name), name)));
  $("callers").names = names.join();
});
