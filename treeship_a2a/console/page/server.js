// Talking to the console's API, and keeping the state current.

import { may, reset, state, update } from "./state.js";

// The server sends its status at least every few seconds.
const SILENCE = 8000;
const POLL = 2000;
const PAGE = 50;
// Per path, as one origin can mount several consoles.
const tokenSlot = `treeship-a2a token ${location.pathname}`;
let session = null;

export const savedToken = () => sessionStorage.getItem(tokenSlot);

async function request(path, options = {}) {
  const headers = { Authorization: `Bearer ${savedToken()}`, "Content-Type": "application/json" };
  let response;
  try {
    response = await fetch(`api/${path}`, { signal: AbortSignal.timeout(SILENCE), ...options, headers });
  } catch {
    throw new Error("The console did not answer.");
  }
  if (response.status === 401) signOut("That token is unknown, has expired or was revoked.");
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  // A proxy's error does not say whether an order got through; ours does.
  const isDefinite = body.status === "error" && response.status < 500;
  throw Object.assign(new Error(body.error ?? `HTTP ${response.status}`), { isDefinite, status: response.status });
}

export async function get(path, query = {}) {
  const terms = Object.entries(query).filter(([, value]) => value || value === 0);
  return (await request(`${path}?${new URLSearchParams(terms)}`)).json();
}

export async function post(path, terms) {
  return (await request(path, { method: "POST", body: JSON.stringify(terms), signal: AbortSignal.timeout(20_000) })).json();
}

export function signIn(given) {
  const token = given.trim().replace(/^.*#token=/, "");
  if (!/^[\w-]+$/.test(token)) return signOut("That does not look like a token.");
  sessionStorage.setItem(tokenSlot, token);
  session?.abort();
  reset();
  stayConnected((session = new AbortController()).signal);
}

export function signOut(signInError = "") {
  sessionStorage.removeItem(tokenSlot);
  session?.abort();
  session = null;
  reset({ signInError });
}

const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

async function stayConnected(signedOut) {
  pollDetails(signedOut);
  while (!signedOut.aborted) {
    try {
      const me = await get("me");
      if (signedOut.aborted) return;
      update({ me });
      if (!may("view")) update({ isConnected: true });
      else await Promise.all([readEvents(signedOut), loadDetails()]);
    } catch {
      if (!signedOut.aborted) update({ isConnected: false });
    }
    await pause(1000);
  }
}

async function readEvents(signedOut) {
  const silent = new AbortController();
  let timer = setTimeout(() => silent.abort(), SILENCE);
  const response = await request("events", { signal: AbortSignal.any([signedOut, silent.signal]) });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    clearTimeout(timer);
    timer = setTimeout(() => silent.abort(), SILENCE);
    const frames = (pending + chunk.value).split(/\r?\n\r?\n/);
    pending = frames.pop();
    for (const frame of frames) {
      const [, name, data] = frame.match(/^event: (\w+)\r?\ndata: (.*)$/s) ?? [];
      if (name === "status") update({ status: JSON.parse(data), isConnected: true });
      if (name === "refusals" && !state.before) load("refusals");
    }
  }
  throw new Error("the stream has ended");
}

async function pollDetails(signedOut) {
  for (let round = 1; !signedOut.aborted; round++) {
    await pause(POLL);
    if (!may("view") || document.hidden) continue;
    await loadDetails();
    if (round % 5 === 0) load("ran"); // it reads a day of the log
  }
}

const QUESTIONS = {
  running: ({ place }) => ["tasks", { actor: place.actor, limit: 200 }],
  ran: ({ place, ranLimit }) => place.actor && ["tasks", { actor: place.actor, since: "1d", limit: ranLimit }],
  history: ({ place }) => ["history", { actor: place.actor }],
  refusals: ({ place, before }) => ["receipts", { ...place, before_seq: before, limit: PAGE }],
};
const underWay = new Set();

// An answer to a question that is no longer being asked is dropped.
export async function load(name) {
  const [question, asker] = [QUESTIONS[name](state), session];
  const asked = JSON.stringify(question);
  if (!question || underWay.has(asked)) return;
  underWay.add(asked);
  const answer = await get(...question).catch((error) => ({ failure: error.message }));
  underWay.delete(asked);
  if (asker === session && asked === JSON.stringify(QUESTIONS[name](state))) update({ [name]: { ...answer, asked } });
}

export function loadDetails() {
  const names = ["running", "history", state.before ? null : "refusals", state.ran ? null : "ran"];
  return Promise.all(names.filter(Boolean).map(load));
}
