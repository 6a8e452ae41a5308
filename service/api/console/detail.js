// The panel beside the list: what is open in it, and when it is drawn again.

import { Problem } from "./api.js";
import { askToDelete } from "./deleting.js";
import { $, setText, visible } from "./dom.js";
import { focusList } from "./list.js";
import { say } from "./panel.js";
import { changeSettings, linkTo, place, subject } from "./place.js";
import { refresher } from "./refresher.js";
import { loadStored } from "./stored.js";
import { loadChannel, loadQueue } from "./streams.js";

let opened = null; // the address of the name, queue or channel
let asked = null; // what the user waits for: "open", "restore" or "exact"
let target = null; // what the Delete button removes
let isMoving = false; // whether the values have changed since it was opened
let isPaused = false;
let wantsFocus = false;

function drawn(deletable, hasChanged = false) {
  target = deletable;
  isMoving ||= hasChanged;
  $("delete").hidden = !target;
  $("pause").hidden = !isMoving || !target;
  if (!wantsFocus) return;
  wantsFocus = false;
  [$("slice"), $("restore"), $("name")].find((node) => node.offsetParent)?.focus();
}

function setPaused(paused) {
  isPaused = paused;
  setText($("pause"), paused ? "Resume" : "Pause");
  $("pause").classList.toggle("primary", paused);
}

export const detail = refresher(
  async (signal) => {
    const [at, wanted] = [place(), asked];
    if ((at.name ?? at.channel ?? at.queue) === null || (isPaused && !wanted)) return;
    const load = at.name !== null ? loadStored : at.channel !== null ? loadChannel : loadQueue;
    try {
      const isLive = await load(at, wanted, signal, drawn);
      if (isLive && !document.hidden) detail.soon(); // a message makes no event
    } catch (error) {
      if (signal.aborted || !(error instanceof Problem)) throw error;
      // What the user asked for is not tried again, so its error stays until the next action.
      const action = { restore: "bring it into memory", exact: "read every value" }[wanted];
      if (action) return ask("open", `Could not ${action}: ${error.message}`);
      if ([0, 401].includes(error.status)) return;
      say(error.message);
    }
    asked = null;
  },
  { least: 100, rest: 2 },
);

function ask(what, trouble = "") {
  asked = what;
  // Exact figures of values that keep changing would be gone with the next refresh.
  setPaused(what === "exact" && isMoving);
  setText($("trouble"), trouble);
  detail.now();
}

export function openDetail() {
  const at = place();
  const name = at.name ?? at.channel ?? at.queue;
  $("heading").hidden = name === null;
  $("slice").value = at.take ?? at.slice ?? "";
  document.title = name === null ? "tensorlib" : `${visible(name)} · tensorlib`;
  setText($("name"), visible(name ?? ""));
  if (name === null) {
    say("Choose a tensor to see its values, layout and holders.");
  } else if (opened !== linkTo(subject(at))) {
    say("Loading…");
    if (opened !== null) changeSettings({ members: "" });
    [isMoving, $("pause").hidden, $("delete").hidden] = [false, true, true];
    if ($("detail").offsetTop > $("list").offsetTop) $("detail").scrollIntoView(); // a narrow page
  }
  opened = linkTo(subject(at));
  ask("open");
}

// Enter on a row leads on to the slice box, and Escape leads back.
for (const table of [$("rows"), $("members"), $("parts")]) {
  table.addEventListener("keydown", ({ key, target: { hash } }) => {
    if (key !== "Enter" || !hash) return;
    wantsFocus = true;
    if (hash === location.hash) drawn(target);
  });
}
$("close").addEventListener("click", () => {
  focusList();
  location.hash = "";
});
$("restore").addEventListener("click", () => {
  say("Reading it from disk…");
  ask("restore");
});
$("exact").addEventListener("click", () => {
  $("exact").hidden = true;
  setText($("sampled"), "A sample. Reading every value…");
  ask("exact");
});
$("pause").addEventListener("click", () => {
  setPaused(!isPaused);
  detail.now(); // which drops a drawing that is under way
});
$("delete").addEventListener("click", () => askToDelete(target));
