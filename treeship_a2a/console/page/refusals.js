// The refusals, filtered and paged, and one receipt in words.

import { $, actorLink, button, drawList, element, folded, row, setText } from "./dom.js";
import { get, load } from "./server.js";
import { onChange, state, update } from "./state.js";
import { knownAs, nameOf, plural, termsOf, timeOf, visible, whom } from "./words.js";

const STAGES = {
  admission: "was refused when its request arrived",
  start: "had a task rejected just before it began",
  running: "had a running task stopped",
  dispatch: "was kept from sending a task on",
  tool: "had a tool call refused",
  check: "asked, and was refused",
};
let drawnFor = null;
let opened = null;

const under = ({ halt, meta }) => (halt ? `the halt of ${whom(halt)}` : `a halt from ${meta.source}`);

function receiptRow(receipt) {
  const open = button("Receipt", `Receipt ${receipt.id}`, () => showReceipt(receipt.seq));
  if (receipt.damaged) return row("A damaged record", [`At position ${receipt.seq}. Run \`verify\`.`], open);
  const times = receipt.meta.count && `${plural(receipt.meta.count, "refusal")} with no receipt`;
  const facts = [timeOf(receipt.timestamp), knownAs(receipt.trust), `at ${receipt.at}`, times, `under ${under(receipt)}`];
  return row(actorLink(receipt.refused), [facts.filter(Boolean).join(" · ")], open);
}

function inWords(receipt) {
  if (receipt.damaged) return [`This record is damaged: ${receipt.damaged}`];
  const { refused, trust, at, halt, meta } = receipt;
  const survivors = Object.entries(meta.survivors ?? {}).map(([kind, number]) => `${number} ${kind}`).join(", ");
  return [
    `At ${timeOf(receipt.timestamp)}, ${refused} (${knownAs(trust)}) ${STAGES[at] ?? "was refused"}, under ${under(receipt)}.`,
    halt && `That halt was given ${termsOf(halt)}. ${halt.reason ? `Its reason: ${halt.reason}` : "It gave no reason."}`,
    meta.task_id && `The task was ${meta.task_id}.`,
    at === "running" && (survivors ? `This had not ended: ${survivors}.` : meta.note ?? "Nothing of it was left running."),
  ];
}

async function showReceipt(seq) {
  const [mine, link] = [(opened = {}), $("receipt-download")];
  const say = (tone, text) => Object.assign($("receipt-verdict"), { className: `banner ${tone}`, textContent: visible(text) });
  say("", "Verifying…");
  for (const id of ["receipt-words", "receipt-fields"]) $(id).replaceChildren();
  link.hidden = true;
  $("receipt-dialog").showModal();
  const receipt = await get(`receipts/${seq}`).catch((error) => ({ failure: error.message }));
  if (opened !== mine) return;
  if (receipt.failure) return say("warn", `It could not be checked. ${receipt.failure}`);
  say(receipt.verifies ? "good" : "bad", receipt.verifies ? "Verifies under this workspace's root key" : `Does NOT verify: ${receipt.problem}`);
  const command = `treeship-a2a verify ${receipt.id}.txt --key ${state.me.root}`;
  const check = receipt.record && element("p", "hint", "To check the download anywhere: ", element("code", "", command));
  $("receipt-words").replaceChildren(...[...inWords(receipt).filter(Boolean).map(folded), check].filter(Boolean));
  const { id, session, kid, payload, meta } = receipt;
  const fields = Object.entries({ id, position: seq, session, key: kid, ...payload, ...meta });
  const text = (value) => (typeof value === "object" ? JSON.stringify(value) : String(value));
  $("receipt-fields").replaceChildren(...fields.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", text(value))]));
  Object.assign(link, { hidden: !receipt.record, href: `data:text/plain,${receipt.record}`, download: `${id}.txt` });
}

function drawHaltFilter() {
  const halts = (state.history?.orders ?? []).filter((order) => order.event === "halt");
  const options = new Map([["", "any halt"], ...halts.map((order) => [order.halt, `${nameOf(order.actor)}, ${timeOf(order.timestamp)}`])]);
  const [select, chosen] = [$("halt-filter"), state.place.halt ?? ""];
  if (!options.has(chosen)) options.set(chosen, chosen);
  const isCurrent = select.drawn === [...options.keys()].join();
  if (!isCurrent && (document.activeElement !== select || !select.length)) {
    select.drawn = [...options.keys()].join();
    select.replaceChildren(...[...options].map(([value, label]) => new Option(visible(label), value)));
  }
  select.value = chosen;
}

function draw({ anew = false } = {}) {
  const { receipts = [], next, asked, failure } = state.refusals;
  $("feed").dataset.empty = failure ? `NOT KNOWN: ${visible(failure)}` : "None.";
  drawList($("feed"), receipts.map((each) => ({ ...each, key: each.seq, record: null })), receiptRow, { anew: anew || asked !== drawnFor });
  drawnFor = asked;
  const isBehind = receipts.length > 0 && $("feed").firstElementChild?.dataset.key !== String(receipts[0].seq);
  $("newer").disabled = !state.before && !isBehind;
  setText($("newer"), isBehind ? "Show the new ones" : "Show the newest");
  $("older").disabled = !next;
  $("stage-filter").value = state.place.stage ?? "";
  drawHaltFilter();
  if (!state.me) $("receipt-dialog").close();
}

function turnTo(before) {
  update({ before });
  draw({ anew: true });
  $("feed").scrollTop = 0;
  load("refusals");
}

function filterBy(name, value) {
  const terms = Object.entries({ ...state.place, [name]: value }).filter(([, each]) => each);
  location.hash = new URLSearchParams(terms).toString();
}

onChange(draw);
$("older").addEventListener("click", () => turnTo(Number($("feed").lastElementChild.dataset.key)));
$("newer").addEventListener("click", () => turnTo(null));
$("stage-filter").addEventListener("change", ({ target }) => filterBy("stage", target.value));
$("halt-filter").addEventListener("change", ({ target }) => filterBy("halt", target.value));
$("receipt-close").addEventListener("click", () => $("receipt-dialog").close());
