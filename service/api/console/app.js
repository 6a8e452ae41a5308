// Signing in, and keeping the page up to date.

import { asToken, dropToken, follow, get, session, setToken, token } from "./api.js";
import { drawCapacity } from "./capacity.js";
import { detail, openDetail } from "./detail.js";
import { $, setText } from "./dom.js";
import { inventory, openInventory } from "./inventory.js";
import { focusList, list, openList, totals } from "./list.js";
import { place, takeToken } from "./place.js";
import { refresher } from "./refresher.js";

// Taking hold of a tensor and letting go make no event, so the page also asks now and then.
const POLL_MS = 2000;
// A service that is suspended or cut off refuses nothing, and only its silence tells.
const PATIENCE_MS = 4000;

let state = "starting"; // or "in", or "out"
let stream = null;
let answered = null;

const parts = () => (place().inventory === null ? [list, totals, detail] : [inventory]);

const heartbeat = refresher(
  async (signal) => {
    if (state === "out" || document.hidden) return;
    let stats = null;
    try {
      stats = await get("stats", null, {}, AbortSignal.timeout(PATIENCE_MS));
    } catch (error) {
      if (error.status === 401) return;
    }
    signal.throwIfAborted();
    if (!stats) return setStatus("Reconnecting");
    answered = new Date();
    drawCapacity(stats);
    const wasLost = !$("stale").hidden; // then their last requests may never end
    setStatus("Live");
    if (state === "starting") enter("in");
    else for (const part of parts()) part[wasLost ? "now" : "soon"]();
    listen();
  },
  { rest: 0 },
);

async function listen() {
  if (stream) return;
  stream = new AbortController();
  await follow(stream.signal, heartbeat.soon);
  stream = null;
  heartbeat.soon();
}

function setStatus(text) {
  setText($("status"), text);
  $("status").className = text.toLowerCase();
  $("stale").hidden = text !== "Reconnecting";
  if ($("stale").hidden) return;
  stream?.abort(); // it may have died without a word
  const since = answered ? ` This is the store as it was at ${answered.toLocaleTimeString()}.` : "";
  setText($("stale"), `The service does not answer.${since}`);
}

function open() {
  openInventory();
  openList();
  openDetail();
}

function enter(next) {
  state = next;
  $("app").hidden = state !== "in";
  $("sign-in").hidden = state !== "out";
  $("sign-out").hidden = state !== "in" || !token();
  if (state === "in") return open();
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
  setToken(asToken(text));
  enter("starting");
  heartbeat.now();
}

function navigate() {
  const offered = takeToken();
  if (offered !== null) signIn(offered);
  else if (state === "in") open();
  else heartbeat.now();
}

session.addEventListener("refused", refuse);
session.addEventListener("changed", () => [heartbeat, ...parts()].forEach((part) => part.now()));
$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  signIn($("token").value.trim());
  $("token").value = "";
});
$("sign-out").addEventListener("click", () => {
  sessionStorage.clear();
  history.replaceState(null, "", location.pathname);
  location.reload(); // a new page, with nothing of the store left in it
});
addEventListener("keydown", (event) => {
  if (state !== "in" || $("confirm").open || event.ctrlKey || event.metaKey) return;
  if (event.key === "/" && !event.target.matches("input")) {
    event.preventDefault();
    $("search").select();
    $("search").focus();
  } else if (event.key === "Escape" && place().inventory !== null) {
    $("gauge").click();
    $("gauge").focus();
  } else if (event.key === "Escape" && $("detail").contains(event.target)) {
    focusList();
  }
});
// A browser opens only six connections to a host, so a hidden tab gives up its stream.
document.addEventListener("visibilitychange", () =>
  document.hidden ? stream?.abort() : heartbeat.now(),
);
addEventListener("popstate", navigate); // also for a link, and where only the query differs
setInterval(heartbeat.soon, POLL_MS);
navigate();
