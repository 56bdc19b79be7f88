// Making elements, and keeping lists up to date without moving anything under a finger.

import { nameOf, visible } from "./words.js";

const FOLDED_PAST = 200;
// A second tap of a double tap comes within this many milliseconds.
export const SECOND_TAP = 600;
const isTouch = matchMedia("(pointer: coarse)");

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter(Boolean).map((child) => (child instanceof Node ? child : visible(child))));
  return node;
}

export function setText(node, text) {
  if (node.textContent !== visible(text)) node.textContent = visible(text);
}

export function button(label, description, onClick) {
  const node = element("button", "", label);
  node.type = "button";
  node.setAttribute("aria-label", visible(description));
  node.addEventListener("click", onClick);
  return node;
}

export function actorLink(actor) {
  const link = element("a", "", nameOf(actor));
  link.href = `#${new URLSearchParams(actor === "*" ? {} : { actor })}`;
  link.title = visible(actor);
  return link;
}

export function folded(text) {
  if (!text || text.length <= FOLDED_PAST) return text && element("p", "", text);
  return element("details", "", element("summary", "", `${text.slice(0, FOLDED_PAST / 2)}…`), text);
}

export const tag = (tone, label) => element("span", `tag ${tone}`, label);

export function row(title, details, ...beside) {
  const lines = details.filter(Boolean).map((line) => (line instanceof Node ? line : element("p", "hint", line)));
  return [element("div", "", element("strong", "", title), ...lines), ...beside.filter(Boolean)];
}

// A finger gives no warning before it lands, so there a busy list moves only when asked to.
export function isHeld(list) {
  const isTouched = isTouch.matches ? list.id === "feed" : list.matches(":hover");
  return list.children.length > 0 && list.matches(".steady") && (isTouched || list.contains(document.activeElement));
}

// Each item has a `key`. Its row is made once, and only the parts that differ are replaced.
export function drawList(list, items, build, { anew = false } = {}) {
  const rows = new Map([...list.children].map((node) => [node.dataset.key, node]));
  const holds = !anew && isHeld(list);
  let place = list.firstElementChild;
  for (const item of items) {
    const key = String(item.key);
    const node = rows.get(key) ?? (holds ? null : element("li"));
    if (!node) continue;
    rows.delete(key);
    node.dataset.key = key;
    node.classList.remove("gone");
    fill(node, item, build);
    while (place && rows.has(place.dataset.key) && !items.some((each) => String(each.key) === place.dataset.key)) place = place.nextElementSibling;
    if (node === place) place = place.nextElementSibling;
    else if (!holds) list.insertBefore(node, place);
  }
  for (const node of rows.values()) {
    if (!holds) node.remove();
    else if (list.id !== "feed") node.classList.add("gone");
  }
}

function fill(node, item, build) {
  const drawn = JSON.stringify(item);
  if (node.drawn === drawn) return;
  node.drawn = drawn;
  const parts = build(item);
  parts.forEach((part, index) => {
    const old = node.children[index];
    if (!old) node.append(part);
    else if (!old.isEqualNode(part)) old.replaceWith(part);
  });
  while (node.children.length > parts.length) node.lastElementChild.remove();
}
