// Signing in, and keeping the page up to date.

import { dropToken, follow, get, ignoreProblem, session, setToken, token } from "./api.js";
import { refreshCapacity } from "./capacity.js";
import { openDetail, refreshDetail } from "./detail.js";
import { $, oneAtATime, setText, sleep } from "./dom.js";
import { markChosen, refreshList } from "./list.js";
import { takeToken } from "./place.js";

// Taking hold of a tensor and letting go make no event, so the page also asks now and then.
const POLL_MS = 2000;
const LEAST_PAUSE_MS = 300;

let state = "starting"; // or "in", or "out"
let stream = null;

const refresh = oneAtATime(async () => {
  if (state === "starting") await get("stats").catch(ignoreProblem);
  if (state !== "in" || document.hidden) return;
  listen();
  await Promise.all([refreshCapacity(), refreshList()]);
  refreshDetail();
}, LEAST_PAUSE_MS);

async function listen() {
  if (stream) return;
  stream = new AbortController();
  await follow(stream.signal, refresh);
  await sleep(LEAST_PAUSE_MS);
  stream = null;
}

function setStatus(text) {
  setText($("status"), text);
  $("status").className = text.toLowerCase();
}

function enter(next) {
  state = next;
  $("app").hidden = state !== "in";
  $("sign-in").hidden = state !== "out";
  $("sign-out").hidden = state !== "in" || !token();
  if (state === "in") return openDetail();
  stream?.abort();
  setStatus("");
  setText($("store-path"), "");
  if (state === "out") $("token").focus();
}

function refuse() {
  if (state === "out") return;
  const wrong = "The service does not accept that token.";
  setText($("sign-in-error"), token() ? wrong : "");
  dropToken();
  enter("out");
}

function signIn(text) {
  // Anything else cannot be a token, and fetch would refuse it as a header.
  setToken(/^[!-~]+$/.test(text) ? text : "-");
  enter("starting");
  refresh();
}

function navigate() {
  const offered = takeToken();
  if (offered !== null) return signIn(offered);
  if (state !== "in") return refresh();
  markChosen();
  openDetail();
}

session.addEventListener("refused", refuse);
session.addEventListener("lost", () => state !== "out" && setStatus("Reconnecting"));
session.addEventListener("answered", () => {
  if (state === "starting") enter("in");
  if (state === "in") setStatus("Live");
});
$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn($("token").value.trim());
  $("token").value = "";
});
$("sign-out").addEventListener("click", () => {
  dropToken();
  history.replaceState(null, "", location.pathname);
  location.reload(); // a new page, with nothing of the store left in it
});
// A browser opens only six connections to a host, so a hidden tab gives up its stream.
document.addEventListener("visibilitychange", () =>
  document.hidden ? stream?.abort() : refresh(),
);
addEventListener("hashchange", navigate);
setInterval(refresh, POLL_MS);
navigate();
