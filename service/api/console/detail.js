// The panel for one tensor or bundle.

import { get, ignoreProblem } from "./api.js";
import { $, count, el, oneAtATime, setFacts, setText, shape, size } from "./dom.js";
import { linkTo, place } from "./place.js";
import { drawPreview } from "./plot.js";
import { setSnippets } from "./snippets.js";

const MOST_LISTED = 200;
const MOST_CHARACTERS = 2000;

let shown = null; // the place and version that are drawn
let whole = null; // the descriptor of the open name
let member = null;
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
  const { name, slice } = place();
  $("heading").hidden = name === null;
  $("slice").value = slice ?? "";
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
    if (whole?.handle !== listed.handle || listed.spilled) whole = await get("tensors", at.name);
    const chosen = at.member ?? whole.members?.[0]?.name ?? null;
    let [view, preview, fault] = [whole, null, ""];
    try {
      const query = { member: chosen, slice: at.slice };
      if (chosen !== null || at.slice) view = await get("tensors", at.name, query);
      if (view.kind === "tensor") preview = await get("preview", at.name, { ...query, side: 320 });
    } catch (error) {
      if (![400, 404, 413, 422].includes(error.status)) throw error;
      [view, fault] = [whole, error.message];
    }
    if (!isOpen(at)) return;
    member = chosen;
    draw(view, preview, fault);
    // Until a member is chosen, what one wants of a bundle is all of it.
    if (fault || (whole.members && at.member === null && !at.slice)) {
      setSnippets({ name: at.name, member: null, slice: null }, whole, []);
    } else {
      setSnippets({ ...at, member }, view, preview?.keys ?? []);
    }
    if (!shown) setFacts($("holders"), []);
    shown = wanted;
  }
  // After the preview, during which the service itself is a holder.
  const found = await get("holders", at.name);
  if (isOpen(at)) drawHolders(found);
}

function draw(view, preview, fault) {
  $("absent").hidden = true;
  $("present").hidden = false;
  const tags = [
    `version ${whole.version}`,
    ...["mutable", "evictable"].filter((flag) => whole[flag]),
  ];
  $("tags").replaceChildren(...tags.map((text) => el("span", "tag", text)));
  $("bundle").hidden = !whole.members;
  if (whole.members) drawMembers();
  $("slicer").hidden = whole.members?.length === 0;
  $("slice").setAttribute("aria-invalid", Boolean(fault));
  setText($("slice-error"), fault);
  $("preview").hidden = !preview;
  if (preview) drawPreview(preview);
  const when = (time) =>
    new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });
  const layout = view.shape && [
    ["shape", shape(view.shape)],
    ["dtype", view.dtype],
    ["order", view.order],
    ["byte strides", shape(view.byte_strides)],
    ["byte offset", String(view.byte_offset)],
  ];
  setFacts($("layout"), [
    ...(layout ?? []),
    ["size", size(view.nbytes)],
    ["created", when(view.created)],
    ...(view.expires ? [["expires", when(view.expires)]] : []),
  ]);
  drawEntries("metadata", whole.metadata);
  drawEntries("values", whole.values ?? {});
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
  const found = whole.members.filter(({ name }) => name.toLowerCase().includes(wanted));
  const focused = $("members").contains(document.activeElement) && document.activeElement.href;
  const rows = found.slice(0, MOST_LISTED).map((one) => {
    const link = el("a", "", one.name);
    link.href = linkTo({ name: whole.name, member: one.name });
    link.title = one.name;
    const cells = [
      ["name", link],
      ["shape", shape(one.shape)],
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
  const part = rows.length < whole.members.length ? `${rows.length} of ` : "";
  setText(
    $("member-count"),
    `${part}${count(whole.members.length, "member")}, ${size(whole.nbytes)}`,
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
  location.hash = linkTo({ name: place().name, member, slice: $("slice").value.trim() || null });
});
$("member-search").addEventListener("input", drawMembers);
$("close").addEventListener("click", () => (location.hash = ""));
$("restore").addEventListener("click", () => {
  restore = true;
  say("Reading it from disk…");
  refreshDetail();
});
