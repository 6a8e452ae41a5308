// Who has the memory: the largest owners of each kind, which add up to what is in use.

import { get } from "./api.js";
import { deleteButton } from "./deleting.js";
import { $, age, count, duration, el, link, setChildren, setText, size, visible } from "./dom.js";
import { changeSettings, linkTo, place, setting } from "./place.js";
import { refresher } from "./refresher.js";
import { subscriber } from "./streams.js";

// Each part's colour in the bar, its title, and what gives its memory back.
const PARTS = {
  names: ["stored", "Names", "Freed by deleting or replacing them."],
  copies: [
    "stored",
    "Copies from other nodes",
    "Dropped when room is needed and nothing holds them.",
  ],
  bases: ["linked", "Kept for links", "Freed with the last link to them."],
  queues: ["queued", "Queues", "Freed as their items are taken."],
  channels: ["channels", "Channels", "Freed by deleting them."],
  nameless: ["shared", "Shared without a name", "Freed when their holders let go."],
  retired: [
    "retired",
    "Retired but held",
    "Deleted or replaced, and freed when their holders let go.",
  ],
  drafts: ["drafts", "Being written", "Freed if their writers give up or end."],
  pool: [
    "pooled",
    "Pooled",
    "Free memory that is kept for the next puts, and given up when room is needed.",
  ],
};
const USUAL = ["stored", "copied", "linked", "queue", "channel", "shared", "writing", "pooled"];

let before = ""; // the fragment to go back to

export const inventory = refresher(
  async (signal) => {
    if (place().inventory === null) return;
    try {
      const usage = await get("usage", null, { limit: $("owner-limit").value }, signal);
      signal.throwIfAborted();
      setText($("inventory-error"), "");
      draw(usage);
    } catch (error) {
      if (error.status) setText($("inventory-error"), error.message);
      throw error;
    }
  },
  { least: 2000, rest: 10 },
);

function facts({ queue, channel, ...owner }) {
  const found = [];
  if (queue) {
    found.push(
      `${count(queue.length, "item")} waiting`,
      queue.claimed && `${queue.claimed} claimed`,
    );
  } else if (channel) {
    found.push(`${channel.unread} of ${channel.depth} unread`, count(channel.senders, "sender"));
  } else if (owner.created !== null) {
    found.push(`${age(owner.created)} old`);
  }
  if (owner.keeps) found.push(`a link that keeps ${size(owner.keeps)}`);
  if (owner.source !== null) found.push(`from ${visible(owner.source)}`);
  if (owner.expires) {
    const why = /stored|spilled/.test(owner.state) ? "expires in" : "kept for a pickle for";
    found.push(`${why} ${duration(owner.expires - Date.now() / 1000)}`);
  }
  if (owner.held && !owner.holder_count)
    found.push("held by a process that the service cannot see");
  return found.filter(Boolean).join(" · ");
}

function details(owner) {
  const { holders, holder_count: holding, links, link_count: linking, channel } = owner;
  const lines = [[facts(owner)]];
  for (const { pid, command } of holders)
    lines.push([`held by ${pid} `, el("code", "", visible(command))]);
  if (holding > holders.length)
    lines.push([`and ${count(holding - holders.length, "more holder")}`]);
  if (linking) {
    const named = links.map((name) => link(name, linkTo({ name })));
    if (linking > links.length)
      named.push(count(linking - links.length, links.length ? "other link" : "link"));
    lines.push(["kept by ", ...named.flatMap((one, i) => (i ? [", ", one] : [one]))]);
  }
  for (const one of channel?.subscriptions ?? []) {
    lines.push([
      `${subscriber(one)}: lag ${one.lag ?? "unknown"}, missed ${one.missed ?? "unknown"}`,
    ]);
  }
  return lines.map((line) => el("div", "", ...line));
}

function ownerLine(part, owner) {
  const { name, version, state, id } = owner;
  const noun = part === "names" ? "name" : ["queue", "channel"].find((key) => owner[key]);
  let title = name === null ? el("span", "muted", "No name") : visible(name);
  if (noun) title = link(name, linkTo({ [noun]: name }));
  const tags = [name !== null && version && `version ${version}`, !USUAL.includes(state) && state];
  let target = noun && { route: noun === "name" ? "tensors" : part, name, version };
  if (part === "drafts" && id) target = { route: part, name: id, title: name };
  return el(
    "li",
    "",
    el("span", "", title, ...tags.filter(Boolean).map((text) => el("span", "tag", text))),
    el("div", "muted", ...details(owner)),
    el("span", "", target ? deleteButton(target) : ""),
    el("span", "", size(owner.size)),
  );
}

function section(key, part) {
  const [colour, title, remedy] = PARTS[key];
  const lines = key === "pool" ? [] : part.largest.map((owner) => ownerLine(key, owner));
  if (lines.length && part.rest_count) {
    const rest = [`${part.rest_count.toLocaleString("en")} more`, "", "", size(part.rest_size)];
    lines.push(el("li", "muted", ...rest.map((text) => el("span", "", text))));
  }
  const number = el("span", "muted", part.count.toLocaleString("en"));
  const heading = el("h3", colour, el("i", ""), title, number, el("b", "", size(part.size)));
  const node = el("section", "", heading, el("p", "muted", remedy), el("ul", "lines", ...lines));
  node.dataset.part = key;
  return node;
}

function draw(usage) {
  const keys = Object.keys(PARTS).filter((key) => usage[key].count);
  keys.sort((a, b) => usage[b].size - usage[a].size);
  const sections = keys.map((key) => section(key, usage[key]));
  setChildren($("parts"), keys.length ? sections : [el("p", "notice", "No memory is in use.")]);
}

export function openInventory() {
  const isOpen = place().inventory !== null;
  if (!isOpen) before = location.hash;
  $("inventory").hidden = !isOpen;
  $("gauge").ariaExpanded = isOpen;
  setText($("gauge-label"), isOpen ? "Close the inventory" : "Open the inventory");
  $("owner-limit").value = setting("owners");
  $("owner-limit").value ||= "5";
  inventory.now();
}

$("gauge").addEventListener("click", () => {
  location.hash = place().inventory === null ? "#inventory=" : before;
});
$("owner-limit").addEventListener("change", () => {
  changeSettings({ owners: $("owner-limit").value });
  inventory.now();
});
