// Admitted and refused work on one plot, and the orders that explain it.

import { $, actorLink, drawList, element, folded, row, setText } from "./dom.js";
import { onChange, state } from "./state.js";
import { timeOf } from "./words.js";

const BAR = 10_000;
const BARS = 60;
const EVENTS = { halt: "Halt of ", lift: "Lift of ", approval: "Approval to lift " };
let drawn = null;

function shape(name, className, attributes) {
  const node = document.createElementNS($("plot").namespaceURI, name);
  for (const [key, value] of Object.entries({ class: className, ...attributes })) node.setAttribute(key, value);
  return node;
}

function drawPlot({ admitted = {}, refused = {}, orders = [], counted_from: countedFrom, failure }) {
  // By the server's clock, which stamped the counts.
  const first = Math.floor((Date.parse(state.status?.now) || Date.now()) / BAR) - BARS + 1;
  const placeOf = (time) => Date.parse(time) / BAR - first;
  const series = Object.entries({ admitted, refused }).map(([name, counts]) => ({
    name,
    bars: Object.entries(counts).map(([time, count]) => [placeOf(time), count]).filter(([place]) => place >= 0),
  }));
  const peak = Math.max(1, ...series.flatMap(({ bars }) => bars.map(([, count]) => count)));
  const bars = series.flatMap(({ name, bars }, index) => bars.map(([place, count]) => {
    const height = Math.max(2, (96 * count) / peak);
    return shape("rect", name, { x: place * 10 + 1 + 4 * index, y: 100 - height, width: 4, height });
  }));
  const marks = orders.filter((order) => order.event !== "approval" && placeOf(order.timestamp) >= 0).map((order) => {
    const x = Math.min(placeOf(order.timestamp) * 10, 599);
    return shape("line", order.event, { x1: x, x2: x, y1: 0, y2: 100 });
  });
  $("plot").replaceChildren(...bars, ...marks);
  const totals = series.map(({ name, bars }) => `${bars.reduce((sum, [, count]) => sum + count, 0).toLocaleString()} ${name}`);
  const partial = countedFrom ? `, counted since ${timeOf(countedFrom)}` : "";
  setText($("plot-caption"), failure ? `NOT KNOWN: ${failure}` : `${totals.join(", ")}${partial}. The top is ${peak.toLocaleString()} in 10 s.`);
}

const orderRow = (order) =>
  row(element("span", "", EVENTS[order.event], actorLink(order.actor)), [folded(order.reason), `by ${order.by} at ${timeOf(order.timestamp)}`]);

onChange(() => {
  if (drawn === state.history) return;
  drawn = state.history;
  drawPlot(state.history ?? {});
  drawList($("orders"), (state.history?.orders ?? []).map((order) => ({ ...order, key: order.id })), orderRow);
});
