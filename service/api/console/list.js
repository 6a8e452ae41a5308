// The table of names.

import { get, ignoreProblem } from "./api.js";
import { $, count, duration, el, oneAtATime, setText, shape, size } from "./dom.js";
import { linkTo, place } from "./place.js";

const PAGE = 20;
let pages = [""]; // the name after which each page up to this one starts
let next = null;
let rows = new Map();

export const refreshList = oneAtATime(async () => {
  const query = { after: pages.at(-1), limit: PAGE, search: $("search").value.trim() };
  const page = await get("tensors", null, query).catch(ignoreProblem);
  if (!page || query.after !== pages.at(-1)) return;
  if (!page.tensors.length && pages.length > 1) {
    pages.pop();
    refreshList();
    return;
  }
  next = page.next;
  draw(page.tensors, query.search);
});

function makeRow(name) {
  const link = el("a", "", name);
  link.href = linkTo({ name });
  link.title = name;
  const cells = ["shape", "dtype", "number", "number", "number muted"].map((c) => el("td", c));
  const row = el("tr", "", el("td", "name", link), ...cells, el("td", "", el("span", "")));
  row.addEventListener("click", (event) => event.target === link || link.click());
  return row;
}

function draw(tensors, search) {
  // Rows are kept and updated, so that a refresh takes away neither the focus nor a click.
  const old = rows;
  rows = new Map(tensors.map(({ name }) => [name, old.get(name) ?? makeRow(name)]));
  for (const [name, row] of old) if (!rows.has(name)) row.remove();
  tensors.forEach((tensor, at) => {
    const row = rows.get(tensor.name);
    if ($("rows").children[at] !== row) $("rows").insertBefore(row, $("rows").children[at] ?? null);
    const texts = [
      tensor.rows === null ? (tensor.shape ? shape(tensor.shape) : "") : count(tensor.rows, "row"),
      tensor.dtype ?? "bundle",
      size(tensor.nbytes),
      String(tensor.version),
      duration(Date.now() / 1000 - tensor.created),
    ];
    texts.forEach((text, i) => setText(row.cells[i + 1], text));
    row.cells[2].title = texts[1];
    row.cells[3].title = tensor.link ? `A link, which keeps ${size(tensor.keeps)} in memory` : "";
    const held = { true: "held", false: tensor.link ? "link" : "", null: "?" }[tensor.held];
    const state = tensor.spilled ? "spilled" : held;
    setText(row.lastChild.firstChild, state);
    row.lastChild.firstChild.className = state.length > 1 ? `tag ${state}` : "muted";
  });
  markChosen();
  const first = (pages.length - 1) * PAGE;
  setText($("range"), tensors.length ? `${first + 1}–${first + tensors.length}` : "");
  $("previous").disabled = pages.length === 1;
  $("next").disabled = next === null;
  $("no-rows").hidden = tensors.length > 0;
  const empty = "The store is empty. Tensors appear here as soon as they are put.";
  setText($("no-rows"), search ? "No name matches." : empty);
}

export function markChosen() {
  for (const [name, row] of rows) row.classList.toggle("chosen", name === place().name);
}

function turnTo(starts) {
  pages = starts;
  next = null;
  refreshList();
}

$("search").addEventListener("input", () => turnTo([""]));
$("previous").addEventListener("click", () => pages.length > 1 && turnTo(pages.slice(0, -1)));
$("next").addEventListener("click", () => next !== null && turnTo([...pages, next]));
