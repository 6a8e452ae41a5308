// The frame of a line or a heat map, with its ticks.

import { el } from "./dom.js";
import { apart } from "./numbers.js";

// How far a value is from one end of a range to the other.
export function share(value, [low, high]) {
  if (!(high > low)) return 0.5;
  if (typeof low === "bigint" || typeof high === "bigint") {
    return Number(BigInt(value) - BigInt(low)) / Number(BigInt(high) - BigInt(low));
  }
  const scale = Number.isFinite(high - low) ? 1 : 2; // the width of a range can overflow
  return (value / scale - low / scale) / (high / scale - low / scale);
}

// About `wanted` round values in a range, or its two ends where doubles are too coarse for that.
function roundValues([low, high], wanted, whole) {
  if (low === high) return [low];
  if (typeof low === "bigint" || typeof high === "bigint") return [low, high];
  const rough = (high - low) / wanted;
  if (!(rough > Math.max(-low, high, 1e-290) * 1e-13 && rough < 1e307)) return [low, high];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].find((n) => n * power >= rough) * power, whole ? 1 : 0);
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, i) => Number(((first + i) * step).toPrecision(15)));
}

// A tick is a label, and its place from 0 to 1.
export function valueTicks(range, dtype, placeOf) {
  const values = range[0] <= range[1] ? roundValues(range, 6, /int|bool/.test(dtype)) : [];
  return apart(values, "float64", 6).map((label, i) => [label, placeOf(values[i])]);
}

export function indexTicks(length) {
  const ticks = roundValues([0, length - 1], length > 1e7 ? 3 : 5, true);
  return ticks.map((index) => [index.toLocaleString("en"), (index + 0.5) / length]);
}

export function framed(nodes, down, across) {
  const axis = (className, ticks) => {
    const labels = ticks.map(([label, at]) => {
      const node = el("span", "", label);
      node.style.setProperty("--at", `${100 * at}%`);
      return node;
    });
    return el("div", className, ...labels);
  };
  const side = axis("down", down);
  side.style.setProperty("--chars", Math.max(1, ...down.map(([label]) => label.length)));
  // A label at the very end would stick out of the frame.
  const fitting = across.filter(([label, at]) => at < 1 - label.length / 80);
  return el("div", "axes", side, el("div", "field", ...nodes), axis("across", fitting));
}
