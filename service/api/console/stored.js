// The panel for one tensor, bundle, column or pickled object.

import { get } from "./api.js";
import {
  $,
  count,
  el,
  link,
  setChildren,
  setFacts,
  setText,
  shape,
  size,
  visible,
  when,
} from "./dom.js";
import { PAGE_ROWS } from "./grid.js";
import {
  drawEntries,
  drawValue,
  MOST_LISTED,
  say,
  setMembers,
  setTags,
  showParts,
  SIDE,
} from "./panel.js";
import { linkTo } from "./place.js";
import { setSnippets } from "./snippets.js";

const QUICK_BYTES = 16 << 20; // anything larger is first drawn from a sample

let whole = null; // the descriptor of the version that is drawn
let members = []; // its tensors, columns and pickled objects
let shown = null; // that version and the place in it, once the drawing is final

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

// `asked` is "open", "restore", "exact", or null for a refresh. `drawn` is called with what the
// Delete button would remove, and whether the values have changed since the last drawing.
export async function loadStored(at, asked, signal, drawn) {
  const { name, member, slice, take, start } = at;
  // The listing comes first, as a descriptor would bring a spilled tensor back unasked.
  const [listed] = (await get("tensors", null, { prefix: name, limit: 1 }, signal)).tensors;
  signal.throwIfAborted();
  if (listed?.name !== name) {
    say("Nothing has this name now. It will show when it is put.");
    return drawn(null);
  }
  const target = ({ version }) => ({ route: "tensors", name, version });
  if (listed.spilled && asked !== "restore") {
    say(`This is spilled to disk. Looking at it takes ${size(listed.nbytes)} of memory.`, true);
    return drawn(target(listed));
  }
  const isLarge = listed.nbytes > QUICK_BYTES;
  const isStale = shown !== `${listed.handle} ${linkTo(at)}` || listed.mutable;

  // One reply has the descriptors and the figures, so they cannot be of different versions.
  async function look(exact) {
    const known = whole?.handle ?? null;
    const query = { member, slice, take, start, side: SIDE, rows: PAGE_ROWS, exact, known };
    // Hanging up ends the service's helper process, which is worth it only for a long read.
    const found = await get("inspections", name, query, isLarge && exact !== false ? signal : null);
    signal.throwIfAborted();
    if (found.whole) [whole, members] = [found.whole, membersOf(found.whole)];
    draw(at, found);
    drawn(target(whole), whole.mutable || (!asked && Boolean(found.whole)));
    const { statistics, picture } = found.preview ?? {};
    return Boolean(statistics?.sampled || picture?.envelope?.sampled);
  }

  if (asked || isStale || $("present").hidden) {
    shown = null;
    let isSampled = true;
    if (isLarge && asked && asked !== "exact") isSampled = await look(false);
    if (isSampled && isLarge && asked) setText($("sampled"), "A sample. Reading every value…");
    if (isSampled) isSampled = await look(asked === "exact" || null);
    $("exact").hidden = !isSampled;
    shown = `${whole.handle} ${linkTo(at)}`;
  }
  // After the preview, during which the service itself is a holder.
  const found = await get("holders", name, {}, signal);
  signal.throwIfAborted();
  drawHolders(found);
}

function draw(asked, { view, member, is_table: isTable, preview, fault }) {
  view ??= whole;
  const at = { ...asked, member };
  const isDrawn = $("holders").dataset.name === whole.name;
  showParts(...(isDrawn ? ["holders-part", whole.link && "bases-part"] : []));
  setTags([
    `version ${whole.version}`,
    ...["link", "mutable", "evictable"].filter((flag) => whole[flag]),
  ]);
  drawValue(at, {
    preview,
    fault,
    length: view.rows,
    pickled: view.kind === "pickled" ? view : null,
  });
  // The headings of a whole table are its list of members, unless they leave some out.
  const isListed = member === null && isTable && !preview?.grid.more_columns;
  setMembers(isListed ? [] : members, isTable);
  setText($("layout-title"), "Layout");
  setFacts($("layout"), [
    ...layoutOf(view),
    ["size", size(view.nbytes)],
    ...(view.keys.length ? [["whole bundle", size(whole.nbytes)]] : []),
    ...(whole.link ? [["keeps in memory", size(whole.keeps)]] : []),
    ["created", when(view.created)],
    ...(view.expires ? [["expires", when(view.expires)]] : []),
  ]);
  drawEntries("metadata", whole.metadata);
  drawEntries("values", whole.values ?? {});
  // Until a member is chosen, what one wants of a bundle is all of it.
  if (fault || (asked.member === null && !at.slice && at.take === null)) {
    setSnippets({ name: at.name, member: null, slice: null, take: null }, whole, isTable);
  } else {
    setSnippets({ ...at, take: view.rows === null ? null : at.take }, view, Boolean(preview?.grid));
  }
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
  const columns = view.rows !== null && view.members && view.members.length + view.columns.length;
  const facts = [
    ["rows", view.rows?.toLocaleString("en")],
    ["columns", columns && columns.toLocaleString("en")],
    ["type", view.type],
    ["chunks", view.storage?.chunks?.toLocaleString("en")],
  ];
  return facts.filter(([, text]) => text);
}

function baseLine({ name, version, size: bytes, current, links }) {
  let title = [el("span", "muted", "Nameless")];
  if (name !== null) {
    const state = current ? `version ${version}` : `former version ${version}`;
    title = [current ? link(name, linkTo({ name })) : visible(name), el("span", "tag", state)];
  }
  const others = links > 1 ? `and ${count(links - 1, "other link")}` : "";
  const kept = current ? "" : `Kept for this ${others || "link alone"}`;
  return el(
    "li",
    "",
    el("span", "", ...title),
    el("span", "muted", kept),
    el("span", "", size(bytes)),
  );
}

function drawHolders({ name, version, held, holders, bases }) {
  const none = {
    true: "Held by a process of another user or container",
    false: "No process holds it",
    null: "None that the service can see",
  };
  const isSame = version === whole.version;
  setText($("holders-title"), isSame ? "Holders" : `Holders of version ${version}`);
  $("holders-part").hidden = false;
  $("holders").dataset.name = name;
  $("holders").classList.toggle("none", !holders.length);
  const pairs = holders.map(({ pid, command }) => [String(pid), visible(command)]);
  setFacts($("holders"), pairs.length ? pairs : [[none[held], ""]]);
  $("bases-part").hidden = !isSame || !bases.length;
  const lines = bases.slice(0, MOST_LISTED).map(baseLine);
  if (bases.length > MOST_LISTED)
    lines.push(el("li", "muted", `${bases.length - MOST_LISTED} more`));
  setChildren($("bases"), lines);
}
