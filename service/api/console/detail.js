// The panel for one tensor, bundle, column or pickled object.

import { get, ignoreProblem } from "./api.js";
import { $, count, el, oneAtATime, setFacts, setText, shape, size } from "./dom.js";
import { drawGrid, PAGE_ROWS } from "./grid.js";
import { linkTo, place } from "./place.js";
import { drawPreview } from "./plot.js";
import { setSnippets } from "./snippets.js";

const MOST_LISTED = 200;
const MOST_CHARACTERS = 2000;

let shown = null; // the place and version that are drawn
let whole = null; // the descriptor of the open name
let members = []; // its tensors, columns and pickled objects
let member = null;
let hasRows = false; // whether the box takes rows, rather than a tensor's slice
let restore = false;

const isOpen = (at) => linkTo(at) === linkTo(place());

function say(text, canRestore = false) {
  shown = null;
  $("present").hidden = true;
  $("absent").hidden = false;
  $("restore").hidden = !canRestore;
  $("tags").replaceChildren();
  setText($("absent-text"), text);
}

export function openDetail() {
  const { name, slice, take } = place();
  $("heading").hidden = name === null;
  $("slice").value = take ?? slice ?? "";
  document.title = name === null ? "tensorlib" : `${name} · tensorlib`;
  if (name === null) {
    say("Choose a tensor to see its values, layout and holders.");
  } else if (name !== $("name").textContent || !shown) {
    say("Loading…");
    $("member-search").value = "";
    if ($("detail").offsetTop > $("list").offsetTop) $("detail").scrollIntoView(); // a narrow page
  }
  setText($("name"), name ?? "");
  refreshDetail();
}

export const refreshDetail = oneAtATime(async () => {
  const at = place();
  if (at.name === null) return;
  try {
    await load(at);
  } catch (error) {
    ignoreProblem(error);
    if (isOpen(at) && ![0, 401].includes(error.status)) say(error.message);
  }
});

// Two images of one height also have rows, but only a column or a vector makes them data.
const isTable = ({ kind, rows, columns, members }) =>
  kind === "bundle" &&
  rows !== null &&
  (columns.length > 0 || members.some((one) => one.shape.length === 1));

function membersOf(bundle) {
  if (!bundle.members) return [];
  const packed = new Map();
  for (const one of bundle.columns) {
    packed.set(one.position, { ...one, shape: [one.rows], dtype: `column<${one.type}>` });
  }
  for (const one of bundle.pickled) {
    packed.set(one.position, { ...one, dtype: `pickled<${one.type}>` });
  }
  const tensors = bundle.members.values();
  const length = bundle.members.length + packed.size;
  return Array.from({ length }, (_, i) => packed.get(i) ?? tensors.next().value);
}

// The descriptor and the preview of a place, or what is wrong with it.
async function look({ name, member, slice, take, start }) {
  let view = whole;
  try {
    if (member !== null) view = await get("tensors", name, { member });
    if (view.kind === "tensor") {
      const sliced = slice ? await get("tensors", name, { member, slice }) : view;
      return { view: sliced, preview: await get("preview", name, { member, slice, side: 320 }) };
    }
    if (view.rows === null) return { view };
    const query = { member, slice, take, start, side: PAGE_ROWS };
    return { view, preview: await get("preview", name, query) };
  } catch (error) {
    if (![400, 404, 413, 422].includes(error.status)) throw error;
    return { view, fault: error.message };
  }
}

async function load(at) {
  // The listing comes first, as a descriptor would bring a spilled tensor back unasked.
  const [listed] = (await get("tensors", null, { prefix: at.name, limit: 1 })).tensors;
  if (!isOpen(at)) return;
  if (listed?.name !== at.name)
    return say("Nothing has this name now. It will show when it is put.");
  if (listed.spilled && !restore) {
    return say(
      `This is spilled to disk. Looking at it takes ${size(listed.nbytes)} of memory.`,
      true,
    );
  }
  restore = false;
  const wanted = `${listed.handle} ${linkTo(at)}`;
  if (wanted !== shown || listed.mutable) {
    if (whole?.handle !== listed.handle || listed.spilled) {
      whole = await get("tensors", at.name);
      members = membersOf(whole);
    }
    const chosen = at.member ?? (isTable(whole) ? null : (members[0]?.name ?? null));
    const { view, preview, fault } = await look({ ...at, member: chosen });
    if (!isOpen(at)) return;
    member = chosen;
    draw({ ...at, member }, view, preview, fault);
    // Until a member is chosen, what one wants of a bundle is all of it.
    if (fault || (at.member === null && !at.slice && at.take === null)) {
      setSnippets({ name: at.name, member: null, slice: null, take: null }, whole, isTable(whole));
    } else {
      const take = hasRows ? at.take : null;
      setSnippets({ ...at, member, take }, view, Boolean(preview?.grid));
    }
    if (!shown) setFacts($("holders"), []);
    shown = wanted;
  }
  // After the preview, during which the service itself is a holder.
  const found = await get("holders", at.name);
  if (isOpen(at)) drawHolders(found);
}

function draw(at, view, preview, fault) {
  $("absent").hidden = true;
  $("present").hidden = false;
  const tags = [
    `version ${whole.version}`,
    ...["link", "mutable", "evictable"].filter((flag) => whole[flag]),
  ];
  $("tags").replaceChildren(...tags.map((text) => el("span", "tag", text)));
  hasRows = view.rows !== null;
  // The headings of a whole table are its list of members, unless they leave some out.
  const isListed = member === null && isTable(whole) && !preview?.grid.more_columns;
  $("bundle").hidden = !whole.members || isListed;
  if (whole.members) drawMembers();
  $("whole-table").hidden = member === null || !isTable(whole);
  $("whole-table").href = linkTo({ name: whole.name });
  $("slicer").hidden = !hasRows && view.kind !== "tensor";
  setText($("slice-label"), hasRows ? "Rows" : "Slice");
  $("slice").placeholder = hasRows ? "5   or   100:200   or   7, 0, 3" : "0:100, ::2";
  $("slice").setAttribute("aria-invalid", Boolean(fault));
  setText($("slice-error"), fault ?? "");
  $("preview").hidden = !preview || hasRows;
  $("grid").hidden = !preview?.grid;
  if (preview?.grid) drawGrid(preview.grid, at, view);
  else if (preview) drawPreview(preview);
  $("unopened").hidden = view.kind !== "pickled";
  setText($("pickled-type"), view.kind === "pickled" ? view.type : "");
  setText($("pickled-size"), size(view.nbytes));
  const when = (time) =>
    new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  setFacts($("layout"), [
    ...layoutOf(view),
    ["size", size(view.nbytes)],
    ...(whole.link ? [["keeps in memory", size(whole.keeps)]] : []),
    ["created", when(view.created)],
    ...(view.expires ? [["expires", when(view.expires)]] : []),
  ]);
  drawEntries("metadata", whole.metadata);
  drawEntries("values", whole.values ?? {});
}

function layoutOf(view) {
  if (view.kind === "tensor") {
    return [
      ["shape", shape(view.shape)],
      ["dtype", view.dtype],
      ["order", view.order],
      ["byte strides", shape(view.byte_strides)],
      ["byte offset", String(view.byte_offset)],
    ];
  }
  const facts = [
    ["rows", view.rows?.toLocaleString("en")],
    ["columns", isTable(view) && (view.members.length + view.columns.length).toLocaleString("en")],
    ["type", view.type],
    ["chunks", view.storage?.chunks?.toLocaleString("en")],
  ];
  return facts.filter(([, text]) => text);
}

function drawEntries(id, object) {
  const cut = (text) =>
    text.length > MOST_CHARACTERS ? `${text.slice(0, MOST_CHARACTERS)}…` : text;
  const entries = Object.entries(object);
  const pairs = entries
    .slice(0, MOST_LISTED)
    .map(([key, value]) => [
      cut(key),
      cut(typeof value === "string" ? value : JSON.stringify(value)),
    ]);
  if (entries.length > MOST_LISTED) pairs.push(["…", `${entries.length - MOST_LISTED} more`]);
  $(`${id}-part`).hidden = !pairs.length;
  setFacts($(id), pairs);
}

function drawMembers() {
  const wanted = $("member-search").value.trim().toLowerCase();
  const found = members.filter(({ name }) => name.toLowerCase().includes(wanted));
  const focused = $("members").contains(document.activeElement) && document.activeElement.href;
  const rows = found.slice(0, MOST_LISTED).map((one) => {
    const link = el("a", "", one.name);
    link.href = linkTo({ name: whole.name, member: one.name });
    link.title = one.name;
    const cells = [
      ["name", link],
      ["shape", one.shape ? shape(one.shape) : ""],
      ["dtype", one.dtype],
      ["number", size(one.nbytes)],
    ];
    const row = el(
      "tr",
      one.name === member ? "chosen" : "",
      ...cells.map((cell) => el("td", ...cell)),
    );
    row.addEventListener("click", (event) => event.target === link || link.click());
    return row;
  });
  $("members").replaceChildren(...rows);
  [...$("members").querySelectorAll("a")].find((link) => link.href === focused)?.focus();
  const part = rows.length < members.length ? `${rows.length} of ` : "";
  setText(
    $("member-count"),
    `${part}${count(members.length, "member")}, ${size(whole.nbytes)}`,
  );
}

function drawHolders({ held, holders }) {
  const none = {
    true: "Held by a process of another user or container",
    false: "No process holds it",
    null: "None that the service can see",
  };
  $("holders").classList.toggle("none", !holders.length);
  const pairs = holders.map(({ pid, command }) => [String(pid), command]);
  setFacts($("holders"), pairs.length ? pairs : [[none[held], ""]]);
}

$("slicer").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("slice").value.trim();
  const key = hasRows && /[,[]/.test(text) && !text.includes(":") ? "take" : "slice";
  location.hash = linkTo({ name: place().name, member, [key]: text || null });
});
$("member-search").addEventListener("input", drawMembers);
$("close").addEventListener("click", () => (location.hash = ""));
$("restore").addEventListener("click", () => {
  restore = true;
  say("Reading it from disk…");
  refreshDetail();
});
