// The table of names, queues or channels.

import { get } from "./api.js";
import { used } from "./capacity.js";
import { $, age, count, el, link, setChildren, setText, shape, size, visible } from "./dom.js";
import { clickRows, oneStop } from "./keys.js";
import { changeSettings, linkTo, place, setting, subject } from "./place.js";
import { refresher } from "./refresher.js";

const PAGE = 20;
const STARTS = "tensorlib-pages"; // where each page so far began, which Previous needs

const whole = (n) => n.toLocaleString("en");
const tag = (text) => el("span", text.length > 1 ? `tag ${text}` : "muted", text);

function stateOf({ held, link, spilled }) {
  return tag(spilled ? "spilled" : { true: "held", false: link ? "link" : "", null: "?" }[held]);
}

// A link sorts by what it keeps, so that is shown too.
const sizeOf = ({ nbytes, link, keeps }) =>
  el("span", "", size(nbytes), link ? el("small", "keeps", `keeps ${size(keeps)}`) : "");

// A column is a heading, its cells' class, their content, and what it sorts by. A narrow table
// leaves out those of the classes "least" and then "less".
const AGE = ["Age", "number muted", (one) => age(one.created), "age"];
const SIZE = ["Size", "number", (one) => size(one.size), "size"];
const KINDS = {
  tensors: {
    noun: "name",
    columns: [
      [
        "Shape",
        "shape less",
        (t) => (t.rows === null ? t.shape && shape(t.shape) : count(t.rows, "row")),
      ],
      ["Dtype", "dtype less", (t) => visible(t.dtype ?? "bundle")],
      ["Size", "number", sizeOf, "size"],
      ["Version", "number least", (t) => String(t.version)],
      AGE,
      ["Held", "", stateOf],
    ],
  },
  queues: {
    noun: "queue",
    columns: [
      ["Waiting", "number", (q) => whole(q.length)],
      ["Claimed", "number less", (q) => whole(q.claimed)],
      ["Limit", "number less", (q) => (q.maxsize ? whole(q.maxsize) : "")],
      SIZE,
      AGE,
    ],
  },
  channels: {
    noun: "channel",
    columns: [
      ["Sent", "number less", (c) => whole(c.sent)],
      ["Unread", "number", (c) => `${whole(c.unread)} of ${whole(c.depth)}`],
      ["Subscriptions", "number less", (c) => whole(c.subscriptions.length)],
      SIZE,
      AGE,
    ],
  },
};

const route = () => (Object.hasOwn(KINDS, setting("list")) ? setting("list") : "tensors");
const sort = () => (["size", "age"].includes(setting("sort")) ? setting("sort") : "name");
const page = () => Math.min(Math.max(parseInt(setting("page")) || 1, 1), 1e5);

let next = null;
let rows = new Map();
let opened = null; // the settings that are drawn

export const list = refresher(
  async (signal) => {
    const query = { limit: PAGE, search: setting("search").trim(), after: setting("after") };
    Object.assign(query, { sort: sort(), reverse: Boolean(setting("reverse")) });
    const found = await get(route(), null, query, signal).catch((error) => {
      if (error.status !== 400 || !query.after) throw error;
      return { [route()]: [] }; // an address whose page belongs to another order
    });
    signal.throwIfAborted();
    if (!found[route()].length && query.after) return turnBack();
    next = found.next;
    draw(found[route()], query.search);
    // With one page in all, the totals cost nothing, and one would notice them lag behind its rows.
    if (next === null && !query.after && !query.search) totals.now();
  },
  { rest: 5 },
);

// Totals take a pass over all the names, so they are asked for apart from the page, and less often.
export const totals = refresher(
  async (signal) => {
    const query = { limit: 1, search: setting("search").trim(), totals: true };
    const { total } = await get(route(), null, query, signal);
    signal.throwIfAborted();
    const facts = [
      `of ${count(total.count, KINDS[route()].noun)}`,
      `${size(total.size)} in memory`,
    ];
    if (total.spilled) facts.push(`${size(total.spilled)} spilled`);
    setText($("totals"), total.count ? facts.join(" · ") : "");
  },
  { rest: 20 },
);

function drawHeads() {
  const heads = [["Name", "", null, "name"], ...KINDS[route()].columns].map(
    ([text, kind, , by]) => {
      const button = Object.assign(el("button", "", text), {
        value: by,
        ariaLabel: `Sort by ${by}`,
      });
      const head = el("th", kind, by ? button : text);
      const isRising = (by === "name") !== Boolean(setting("reverse"));
      if (by === sort()) head.ariaSort = isRising ? "ascending" : "descending";
      return head;
    },
  );
  setChildren($("heads"), heads);
}

function draw(found, search) {
  const { noun, columns } = KINDS[route()];
  const makeRow = (name) => {
    const first = el("td", "name", link(name, linkTo({ [noun]: name })));
    return el("tr", "", first, ...columns.map(([, className]) => el("td", className)));
  };
  // Rows are kept and updated, so that a refresh takes away neither the focus nor a click.
  const [old, focused] = [rows, document.activeElement];
  const keys = found.map(({ name }) => linkTo({ [noun]: name }));
  rows = new Map(keys.map((key, i) => [key, old.get(key) ?? makeRow(found[i].name)]));
  for (const [key, row] of old) if (!rows.has(key)) row.remove();
  found.forEach((one, at) => {
    const row = rows.get(keys[at]);
    if ($("rows").children[at] !== row) $("rows").insertBefore(row, $("rows").children[at] ?? null);
    columns.forEach(([, className, content], i) => {
      const made = content(one) ?? "";
      if (typeof made !== "string") return setChildren(row.cells[i + 1], [made]);
      setText(row.cells[i + 1], made);
      if (/shape|dtype/.test(className)) row.cells[i + 1].title = made;
    });
  });
  if (focused !== document.activeElement) focused.focus({ preventScroll: true }); // its row moved
  drawHeads();
  markChosen();
  const first = (page() - 1) * PAGE;
  setText($("range"), found.length ? `${whole(first + 1)}–${whole(first + found.length)}` : "");
  $("previous").disabled = !setting("after");
  $("next").disabled = next === null;
  $("no-rows").hidden = found.length > 0;
  let why = [`There are no ${noun}s.`];
  if (search) why = [`No ${noun} matches.`];
  else if (noun === "name" && !used)
    why = ["The store is empty. Tensors appear here when they are put."];
  else if (noun === "name")
    why.push(` The `, link("inventory", "#inventory="), ` shows who has the ${size(used)}.`);
  setChildren($("no-rows"), [el("span", "", ...why)]);
}

function markChosen() {
  for (const [key, row] of rows) row.classList.toggle("chosen", key === linkTo(subject(place())));
  oneStop($("rows"));
}

export function openList() {
  markChosen();
  if ($("search").value !== setting("search")) $("search").value = setting("search");
  for (const tab of $("kinds").children) tab.ariaPressed = tab.value === route();
  const now = [route(), setting("search"), sort(), setting("reverse"), setting("after")];
  const changed = now.findIndex((value, i) => value !== opened?.[i]);
  opened = now;
  if (changed < 0) return;
  next = null;
  list.now();
  if (changed > 1) return;
  setText($("totals"), "");
  totals.now();
}

export const focusList = () => ($("rows").querySelector('[tabindex="0"]') ?? $("search")).focus();

function change(changes) {
  changeSettings({ after: "", page: "", ...changes });
  openList();
}

// Those of the pages up to this one. A tab that came here by a link knows only the first.
function starts() {
  const known = JSON.parse(sessionStorage.getItem(STARTS)) ?? [];
  return known[page() - 1] === setting("after") ? known.slice(0, page()) : [];
}

function turnBack() {
  const after = starts().at(-2);
  change(after ? { after, page: page() - 1 } : {});
}

$("next").addEventListener("click", () => {
  if (next === null) return;
  const known = Object.assign(starts(), { [page() - 1]: setting("after"), [page()]: next });
  sessionStorage.setItem(STARTS, JSON.stringify(known));
  change({ after: next, page: page() + 1 });
});
$("previous").addEventListener("click", turnBack);
$("search").addEventListener("input", () => change({ search: $("search").value }));
$("search").addEventListener("keydown", (event) => {
  if (!["ArrowDown", "Enter"].includes(event.key)) return;
  event.preventDefault();
  focusList();
});
$("kinds").addEventListener(
  "click",
  ({ target }) => target.value && change({ list: target.value }),
);
$("heads").addEventListener("click", ({ target: { value } }) => {
  if (value) change({ sort: value, reverse: value === sort() && !setting("reverse") });
});
clickRows($("rows"));
