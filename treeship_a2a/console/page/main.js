// Signing in, and following the address.

import "./history.js";
import "./refusals.js";
import "./status.js";
import "./tasks.js";
import { $, setText } from "./dom.js";
import { loadDetails, savedToken, signIn, signOut } from "./server.js";
import { may, onChange, state, update } from "./state.js";
import { timeOf } from "./words.js";

function limitsOf({ rights }) {
  const lacking = ["view", "halt", "lift"].filter((right) => !may(right));
  return lacking.map((right) => `${rights.includes(right) ? "The console's key" : "This token"} may not ${right}.`).join(" ");
}

function followAddress() {
  const terms = new URLSearchParams(location.hash.slice(1));
  if (terms.has("token")) {
    history.replaceState(null, "", location.pathname);
    signIn(terms.get("token"));
  }
  const place = Object.fromEntries([...terms].filter(([name]) => ["actor", "stage", "halt"].includes(name)));
  const isAnother = place.actor !== state.place.actor;
  if (isAnother && state.replacing) $("halt-form").reset();
  update({ place, before: null, ...(isAnother && { running: null, ran: null, ranLimit: 50, history: null, replacing: null }) });
  if (isAnother) $("actor").value = place.actor ?? "";
  if (isAnother) scrollTo(0, 0);
  if (may("view")) loadDetails();
}

onChange(() => {
  const { me } = state;
  const asksForToken = !savedToken();
  const isNewlyAsked = asksForToken && $("sign-in").hidden;
  $("sign-in").hidden = !asksForToken;
  $("console").hidden = !me;
  $("sign-out").hidden = asksForToken;
  $("connection").hidden = state.isConnected;
  document.body.classList.toggle("stale", !state.isConnected);
  setText($("sign-in-error"), state.signInError);
  setText($("who"), me ? `${me.name}${me.expires_at ? `, until ${timeOf(me.expires_at)}` : ""}` : "");
  setText($("limits"), me ? limitsOf(me) : "");
  for (const part of document.querySelectorAll(".viewed")) part.hidden = !may("view");
  $("actor-heading").hidden = !state.place.actor;
  setText($("actor-name"), state.place.actor ?? "");
  if (isNewlyAsked) $("token").focus();
});

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn($("token").value);
  $("token").value = "";
});
$("sign-out").addEventListener("click", () => signOut());
addEventListener("hashchange", followAddress);
if (savedToken() && !location.hash.includes("token=")) signIn(savedToken());
followAddress();
