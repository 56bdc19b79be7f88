// What runs now, by caller, and what one actor did.

import { $, actorLink, button, drawList, element, row, setText, tag } from "./dom.js";
import { proposeHalt } from "./orders.js";
import { load } from "./server.js";
import { may, onChange, state, update } from "./state.js";
import { knownAs, nameOf, plural, timeOf } from "./words.js";

const stop = (label, description, actor) => may("halt") && button(label, description, () => proposeHalt({ actor }, { asksReason: true }));

function callerRow({ actor, trust, running }) {
  return row(actorLink(actor), [`${knownAs(trust)}, ${running.toLocaleString()} running`], stop("Halt…", `Halt ${nameOf(actor)}`, actor));
}

function taskRow(task) {
  const owns = [task.threads && plural(task.threads, "thread"), task.processes && plural(task.processes, "process", "processes")];
  const when = `${timeOf(task.started_at)}${task.ended_at ? ` to ${timeOf(task.ended_at)}` : ""}`;
  const facts = [when, task.agent ?? task.host, ...owns, task.acting_for.length > 0 && `for ${task.acting_for.map(nameOf).join(", ")}`];
  const text = element("div", "task", element("p", "one-line", task.task_id ?? "a task with no known id"), element("p", "hint one-line", facts.filter(Boolean).join(" · ")));
  const canStop = task.state === "running" && task.task_id && stop("Stop…", `Stop ${task.task_id}`, `task://${task.task_id}`);
  return [text, canStop || tag(task.state === "survivor" ? "bad" : "", task.state)];
}

// The age changes with every answer, and is not shown.
const keyed = (task) => ({ ...task, age: null, key: `${task.host} ${task.task_id} ${task.started_at}` });

function byCaller({ tasks = [], callers = [] }) {
  const isOf = (caller) => (task) => task.actor === caller.actor && task.trust === caller.trust;
  const sorted = callers.toSorted((a, b) => a.actor.localeCompare(b.actor));
  const grouped = sorted.flatMap((each) => [{ ...each, key: `${each.trust} ${each.actor}`, isCaller: true }, ...tasks.filter(isOf(each)).map(keyed)]);
  return [...grouped, ...tasks.filter((task) => !callers.some((each) => isOf(each)(task))).map(keyed)];
}

function noteOn({ failure, not_known: notKnown, total, tasks }) {
  if (failure || notKnown) return `NOT KNOWN: ${failure ?? notKnown}`;
  return total === undefined ? "Asking the gates…" : `${plural(total, "task")}${tasks.length < total ? `, of which ${tasks.length} are shown` : ""}`;
}

onChange(() => {
  const running = state.running ?? {};
  setText($("tasks-note"), noteOn(running));
  drawList($("tasks"), byCaller(running), (item) => (item.isCaller ? callerRow(item) : taskRow(item)), { anew: !state.running });
  $("past").hidden = !state.place.actor;
  drawList($("ran"), (state.ran?.tasks ?? []).filter((task) => task.state !== "running").map(keyed).reverse(), taskRow, { anew: true });
  setText($("more-ran"), state.ran?.cut ? "Show more" : "Read it again");
});

$("more-ran").addEventListener("click", () => {
  update({ ranLimit: state.ranLimit * (state.ran?.cut ? 2 : 1) });
  load("ran");
});
