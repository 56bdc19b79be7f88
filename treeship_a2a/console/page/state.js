// All that the page knows. Views draw from this alone, and nothing outlives a sign-out.

const blank = () => ({
  me: null,
  signInError: "",
  isConnected: true,
  status: null,
  // What the address asks for: an actor, and filters on its refusals.
  place: {},
  running: null,
  ran: null,
  ranLimit: 50,
  history: null,
  refusals: { receipts: [], next: null },
  // The position before which refusals are shown, once the reader has paged back.
  before: null,
  replacing: null,
  order: null,
});

export const state = blank();
const views = [];

export function onChange(view) {
  views.push(view);
}

export function update(changes = {}) {
  Object.assign(state, changes);
  for (const view of views) view();
}

export function reset(changes) {
  update({ ...blank(), place: state.place, ...changes });
}

export const may = (right) => Boolean(state.me?.usable_rights.includes(right));
