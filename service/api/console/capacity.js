// The capacity bar.

import { $, count, el, setText, size } from "./dom.js";

// The label of each state, and whether it is listed while empty.
const STATES = [
  ["stored", "Stored", true],
  ["linked", "Kept for links", false],
  ["queued", "Queued", false],
  ["channels", "Channels", false],
  ["shared", "Shared", false],
  ["drafts", "Being written", false],
  ["retired", "Retired but held", true],
  ["pooled", "Pooled", true],
  ["spilled", "Spilled to disk", true],
];

const parts = STATES.map(([state, label, always]) => {
  const amount = el("b", "");
  const item = el("span", state, el("i", ""), `${label} `, amount);
  return { state, always, amount, item, segment: el("span", state) };
});
const room = el("span", "room");
$("bar").append(...parts.map((part) => part.segment));
$("bar").lastChild.before(room); // what is spilled lies beyond the capacity
$("legend").append(...parts.map((part) => part.item));

export let used = 0;

export function drawCapacity(stats) {
  used = stats.used;
  setText($("store-path"), stats.store);
  setText($("used"), size(stats.used));
  setText($("of"), `of ${size(stats.capacity)} in use`);
  const troubles = ["eviction", "spill", "refusal"].filter((noun) => stats[`${noun}s`]);
  const counts = [
    count(stats.objects, "name"),
    `${size(stats.free)} free`,
    ...troubles.map((noun) => count(stats[`${noun}s`], noun)),
  ];
  setText($("counts"), counts.join(" · "));
  const resize = (segment, bytes) => {
    segment.hidden = bytes <= 0;
    segment.style.flexGrow = (1000 * bytes) / stats.capacity;
  };
  resize(room, stats.capacity - stats.used);
  for (const { state, always, amount, item, segment } of parts) {
    resize(segment, stats[state]);
    setText(amount, size(stats[state]));
    item.hidden = !always && !stats[state];
  }
}
