// The parts of the panel that stored values, channels and queues share.

import { $, count, el, link, setChildren, setFacts, setText, shape, size, visible } from "./dom.js";
import { drawGrid } from "./grid.js";
import { clickRows, oneStop } from "./keys.js";
import { literal } from "./numbers.js";
import { changeSettings, linkTo, place, setting, subject } from "./place.js";
import { drawPreview } from "./plot.js";

export const MOST_LISTED = 200;
export const SIDE = 256;
const MOST_CHARACTERS = 2000;

let members = [];
let member = null;
let hasRows = false; // whether the box takes rows, rather than a tensor's slice
let revealed = null; // the member that the list was last scrolled to

export function say(text, canRestore = false) {
  $("present").hidden = true;
  $("absent").hidden = false;
  $("restore").hidden = !canRestore;
  setTags([]);
  setText($("absent-text"), text);
}

// Hides all but these parts of the panel, and those that the functions below decide on.
export function showParts(...ids) {
  $("absent").hidden = true;
  $("present").hidden = false;
  for (const id of ["holders-part", "bases-part", "subscriptions-part", "snippets", "waiting"]) {
    $(id).hidden = !ids.includes(id);
  }
}

export const setTags = (texts) =>
  setChildren(
    $("tags"),
    texts.map((text) => el("span", "tag", text)),
  );

// `length` is that of a whole table or column, and null for anything else.
export function drawValue(at, { preview = null, fault = null, length = null, pickled = null }) {
  [member, hasRows] = [at.member, length !== null];
  $("open-member").hidden = member === null;
  setText($("member-name"), visible(member ?? ""));
  $("slicer").hidden = !preview && !fault;
  setText($("slice-label"), hasRows ? "Rows" : "Slice");
  $("slice").placeholder = hasRows ? "5   or   100:200   or   7, 0, 3" : "0:100, ::2";
  $("slice").setAttribute("aria-invalid", Boolean(fault));
  setText($("slice-error"), fault ?? "");
  $("preview").hidden = !preview || Boolean(preview.grid);
  $("grid").hidden = !preview?.grid;
  $("exact").hidden = true;
  if (preview?.grid) drawGrid(preview.grid, at, length);
  else if (preview) drawPreview(preview);
  $("unopened").hidden = !pickled;
  setText($("pickled-type"), visible(pickled?.type ?? ""));
  setText($("pickled-size"), pickled ? size(pickled.nbytes) : "");
}

export function drawEntries(id, object) {
  const cut = (text) =>
    text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text;
  const entries = Object.entries(object);
  const pairs = entries
    .slice(0, MOST_LISTED)
    .map(([key, value]) => [cut(key), cut(typeof value === "string" ? value : literal(value))]);
  if (entries.length > MOST_LISTED) pairs.push(["…", `${entries.length - MOST_LISTED} more`]);
  $(`${id}-part`).hidden = !pairs.length;
  setFacts($(id), pairs);
}

// Call it after `drawValue`. A message's members have only their names.
export function setMembers(found, isTable = false) {
  members = found;
  $("bundle").hidden = !members.length;
  $("whole-table").hidden = member === null || !isTable;
  $("whole-table").href = linkTo(subject(place()));
  if ($("member-search").value !== setting("members"))
    $("member-search").value = setting("members");
  drawMembers();
}

function drawMembers() {
  const wanted = setting("members").trim().toLowerCase();
  const found = members.filter(({ name }) => name.toLowerCase().includes(wanted));
  // A long list is cut to the part that has the open member.
  const at = Math.max(
    found.findIndex(({ name }) => name === member),
    0,
  );
  const first = at - (at % MOST_LISTED);
  const whole = subject(place());
  const rows = found.slice(first, first + MOST_LISTED).map((one) => {
    const cells = [
      ["name", link(one.name, linkTo({ ...whole, member: one.name }))],
      ["shape", one.shape ? shape(one.shape) : ""],
      ["dtype", visible(one.dtype ?? "")],
      ["number", one.dtype ? size(one.nbytes) : ""],
    ];
    return el("tr", one.name === member ? "chosen" : "", ...cells.map((cell) => el("td", ...cell)));
  });
  setChildren($("members"), rows);
  oneStop($("members"));
  const part = rows.length < members.length ? `${rows.length} of ` : "";
  setText($("member-count"), `${part}${count(members.length, "member")}`);
  const [chosen, box] = [$("members").querySelector(".chosen"), $("members").closest(".scroll")];
  if (!chosen || revealed === (revealed = chosen.querySelector("a").href)) return;
  const top = chosen.offsetTop;
  box.scrollTop = Math.min(
    Math.max(box.scrollTop, top + chosen.offsetHeight - box.clientHeight),
    top,
  );
}

$("slicer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("slice").value.trim();
  const key = hasRows && /[,[]/.test(text) && !text.includes(":") ? "take" : "slice";
  location.hash = linkTo({ ...subject(place()), member, [key]: text || null });
});
$("member-search").addEventListener("input", () => {
  changeSettings({ members: $("member-search").value });
  drawMembers();
});
clickRows($("members"));
