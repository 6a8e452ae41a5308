// Drawing a page of a table's or a column's rows. The service has cut each cell short.

import { $, count, el, escaped, setChildren, setText, visible } from "./dom.js";
import { oneStop } from "./keys.js";
import { linkTo, subject } from "./place.js";

export const PAGE_ROWS = 15;

const NUMERIC = /^(u?int\d+|b?float\w*|double|halffloat|decimal\d*\(.*\))$/;

const STRING = /"(?:[^"\\]|\\u[0-9a-f]{4}|\\["\\bfnrt])*/; // up to its closing quote, or its cut
const STRING_OR_MARK = new RegExp(`${STRING.source}"?|([,:])`, "g");

// A cell is JSON text. It is never parsed as a number, which would round a large integer.
function readable(text) {
  if (!text.startsWith('"')) {
    return text.replace(STRING_OR_MARK, (found, mark) => (mark ? `${mark} ` : found));
  }
  const [start] = STRING.exec(text);
  const endsInEscape = !['"', ""].includes(text.slice(start.length));
  return JSON.parse(`${start}"`) + (endsInEscape ? "..." : "");
}

function cell(text, className, oneLine) {
  if (text === null) return el("td", className, el("span", "null", "null"));
  if (text === '""') return el("td", className, el("span", "muted", '""'));
  const full = readable(text);
  // Control characters become their pictures, and bdi keeps right-to-left text in its own cell.
  const shown = full.replace(/[\0-\x1f]/g, (c) =>
    c === "\n" ? (oneLine ? "↵" : c) : String.fromCharCode(0x2400 + c.charCodeAt(0)),
  );
  const node = el("td", className, el("bdi", "", escaped(shown)));
  if (oneLine && full.length > 20) node.title = escaped(full);
  return node;
}

function heading(column, at) {
  const isLink = column.member !== null;
  const name = el(isLink ? "a" : "span", "", el("bdi", "", visible(column.name)));
  if (isLink) name.href = linkTo({ ...subject(at), member: column.member });
  const node = el("th", "", name, el("small", "", visible(column.type)));
  node.title = visible(`${column.name}: ${column.type}`);
  return node;
}

function manyRows({ rows, columns }, at) {
  const classes = columns.map(({ type }) => (NUMERIC.test(type) ? "number" : ""));
  const heads = columns.map((column) => heading(column, at));
  heads.forEach((head, i) => (head.className = classes[i]));
  const lines = rows.map((row, r) => {
    const link = el("a", "", String(row));
    link.href = linkTo({ ...subject(at), member: at.member, slice: row });
    const cells = columns.map(({ cells }, i) => cell(cells[r], classes[i], true));
    return el("tr", "", el("td", "row number", link), ...cells);
  });
  const top = el("tr", "", el("th", "row number", "#"), ...heads);
  return el("table", "", el("thead", "", top), el("tbody", "", ...lines));
}

function oneRow({ columns }, at) {
  const lines = columns.map((column) =>
    el("tr", "", heading(column, at), cell(column.cells[0], "", false)),
  );
  return el("table", "record", el("tbody", "", ...lines));
}

// The buttons step through the pages of the chosen rows, or from one row to its neighbours.
function setTurns(now, last, placeOf) {
  const targets = { first: 0, previous: Math.min(now - 1, last), next: now + 1, last };
  for (const [id, target] of Object.entries(targets)) {
    const disabled = target === now || target < 0 || target > last;
    Object.assign($(`${id}-rows`), { value: linkTo(placeOf(target)), disabled });
  }
}

// `at` is the place that is drawn, and `length` the rows of its whole table or column.
export function drawGrid(grid, at, length) {
  const isOne = grid.count === 1 && grid.rows.length === 1;
  const table = (isOne ? oneRow : manyRows)(grid, at);
  setChildren($("cells"), [table]);
  oneStop($("cells"));

  const facts = [];
  if (isOne) {
    facts.push(`Row ${grid.rows[0]}`);
    setTurns(Number(grid.rows[0]), Number(length) - 1, (slice) => ({
      ...subject(at),
      member: at.member,
      slice,
    }));
  } else {
    const page = Math.ceil(Number(at.start) / PAGE_ROWS);
    const pages = Math.max(Math.ceil(Number(grid.count) / PAGE_ROWS), 1);
    facts.push(count(grid.count, "row"));
    if (pages > 1 || page) facts.push(`page ${page + 1} of ${pages.toLocaleString("en")}`);
    setTurns(page, pages - 1, (to) => ({ ...at, start: to * PAGE_ROWS || null }));
  }
  if (grid.more_columns) facts.push(`${count(grid.more_columns, "column")} not shown`);
  setText($("grid-range"), facts.join(" · "));
}

for (const button of $("grid-turns").children) {
  button.addEventListener("click", () => (location.hash = button.value));
}
