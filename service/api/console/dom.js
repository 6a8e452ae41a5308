// Building elements and formatting numbers. Strings only ever become text nodes.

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
  const fresh = el("dl", "", ...pairs.flatMap(([k, v]) => [el("dt", "", k), el("dd", "", v)]));
  if (fresh.textContent !== list.textContent) list.replaceChildren(...fresh.children);
}

export function size(bytes) {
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

export function number(value, digits = 4) {
  if (!Number.isFinite(value) || (Number.isInteger(value) && Math.abs(value) < 1e9)) {
    return String(value);
  }
  const plain = Math.abs(value) >= 1e-4 && Math.abs(value) < 1e6;
  return plain ? String(Number(value.toPrecision(digits))) : value.toExponential(digits - 2);
}

export const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
export const shape = (lengths) => `[${lengths.join(", ")}]`;
export const sleep = (ms) => new Promise((done) => setTimeout(done, ms));

// Calls that come during a run are served by one more run, so a busy store cannot pile them up.
export function oneAtATime(work, pause = 0) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted) {
        wanted = false;
        await work();
        if (pause) await sleep(pause);
      }
    } finally {
      running = false;
    }
  };
}
