// Building elements and formatting sizes and times. Strings only ever become text nodes.

export const $ = (id) => document.getElementById(id);

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// Writing the same text again would drop the reader's selection.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export function setFacts(list, pairs) {
  const pair = ([key, value]) => [
    el("dt", "", visible(key)),
    el("dd", "", typeof value === "string" ? escaped(value) : value),
  ];
  setChildren(list, pairs.flatMap(pair));
}

export function size(amount) {
  const bytes = Number(amount);
  if (bytes < 1024) return `${bytes} B`;
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 6);
  return `${(bytes / 1024 ** power).toFixed(1)} ${"KMGTPE"[power - 1]}iB`;
}

export function duration(seconds) {
  for (const [length, unit] of [
    [86400, "d"],
    [3600, "h"],
    [60, "m"],
  ]) {
    if (seconds >= length) return `${Math.floor(seconds / length)}${unit}`;
  }
  return `${Math.max(0, Math.floor(seconds))}s`;
}

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const shape = (lengths) => `[${lengths.join(", ")}]`;
export const age = (time) => (time === null ? "" : duration(Date.now() / 1000 - time));
export const when = (time) =>
  new Date(1000 * time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

// Characters that take no room, or turn the text around, would make two names look alike.
const UNSEEN = /[\p{Cc}\p{Bidi_Control}\u00ad\u200b\u2060\ufeff]/gu;
export const escaped = (text, kept = "\n\t") =>
  text.replace(UNSEEN, (c) =>
    kept.includes(c) ? c : `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );
export const visible = (text) => escaped(text, "").replace(/^ | $/g, "␣");

// A long name wraps, by choice after a slash or a dot.
export function link(text, href) {
  const parts = text.length > 400 ? [visible(text)] : visible(text).split(/(?<=[/.])/);
  const node = el("a", "", ...parts.flatMap((part) => [el("wbr", ""), part]).slice(1));
  return Object.assign(node, { href });
}

const attributesOf = (node) =>
  [...(node.attributes ?? [])].flatMap(({ name, value }) =>
    name === "tabindex" ? [] : [name, value],
  );

function update(node, fresh) {
  const signature = (one) => JSON.stringify([one.nodeName, attributesOf(one)]);
  if (signature(node) !== signature(fresh)) node.replaceWith(fresh);
  else if (node.nodeType === Node.TEXT_NODE) setText(node, fresh.data);
  else updateAll(node, [...fresh.childNodes]);
}

function updateAll(node, children) {
  const old = [...node.childNodes];
  children.forEach((fresh, i) => (old[i] ? update(old[i], fresh) : node.append(fresh)));
  for (const extra of old.slice(children.length)) extra.remove();
}

// Only what differs is replaced, so that a refresh takes away no selection, focus or click.
export function setChildren(node, children) {
  const key = (one) => one.href ?? one.ariaLabel;
  const focused = node.contains(document.activeElement) && key(document.activeElement);
  updateAll(node, children);
  if (!focused || node.contains(document.activeElement)) return;
  const again = [...node.querySelectorAll("a, button")].find((one) => key(one) === focused);
  again?.focus({ preventScroll: true });
}
