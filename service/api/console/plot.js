// Drawing a preview: a heat map, an image or a line, and the histogram that is also its legend.

import { $, count, el, number, setFacts, setText } from "./dom.js";

// Even in lightness from end to end, so that it reads in grey and with any colour vision.
const RAMP = [
  [36, 22, 84],
  [58, 72, 160],
  [38, 134, 178],
  [52, 187, 160],
  [160, 222, 110],
  [252, 238, 130],
];
const NOT_FINITE = [244, 63, 140];

// Halved first, as the width of a range of doubles can overflow.
const share = (value, [low, high]) =>
  high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;
const css = (rgb) => `rgb(${rgb.join(" ")})`;

function colour(value, range) {
  if (!Number.isFinite(value)) return NOT_FINITE;
  const at = Math.min(Math.max(share(value, range) || 0, 0), 1) * (RAMP.length - 1);
  const i = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[i].map((from, c) => Math.round(from + (RAMP[i + 1][c] - from) * (at - i)));
}

function rangeOf(values, { min, max }) {
  let [low, high] = [min ?? Infinity, max ?? -Infinity];
  for (const value of values) {
    if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  }
  return [low, high];
}

function cells(picture, values, range) {
  const grid = el("div", "cells");
  grid.style.gridTemplateColumns = `repeat(${picture.columns.length}, minmax(0, 1fr))`;
  for (const value of values) {
    const cell = el("span", share(value, range) >= 0.5 ? "on-light" : "", number(value, 3));
    cell.style.background = css(colour(value, range));
    grid.append(cell);
  }
  return grid;
}

function raster({ rows, columns, channels }, values, range, dtype) {
  const canvas = el("canvas", "");
  [canvas.width, canvas.height] = [columns.length, rows.length];
  const image = new ImageData(columns.length, rows.length);
  const levels = dtype === "uint8" ? [0, 255] : range[0] >= 0 && range[1] <= 1 ? [0, 1] : range;
  for (let i = 0; i < values.length / channels; i++) {
    const own = values.slice(i * channels, (i + 1) * channels);
    let pixel = NOT_FINITE;
    if (channels === 1) pixel = colour(own[0], range);
    else if (own.every(Number.isFinite)) pixel = own.map((value) => 255 * share(value, levels));
    image.data[4 * i + 3] = 255;
    image.data.set(pixel, 4 * i);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  if (channels > 1) {
    // An image keeps its proportions; a heat map fills the frame.
    const ratio = Math.min(Math.max((columns.at(-1) + 1) / (rows.at(-1) + 1), 0.1), 10);
    canvas.className = "image";
    canvas.style.setProperty("--ratio", ratio);
  }
  return canvas;
}

function line(values, range) {
  const make = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  let [trace, gaps] = ["", ""];
  values.forEach((value, i) => {
    const [x, y] = [i + 0.5, (94 - 88 * share(value, range)).toFixed(2)];
    if (!Number.isFinite(value)) gaps += `M${x} 0V100`;
    else trace += Number.isFinite(values[i - 1]) ? `L${x} ${y}` : `M${x} ${y}h0`;
  });
  const svg = make("svg", { viewBox: `0 0 ${values.length} 100`, preserveAspectRatio: "none" });
  svg.append(make("path", { d: gaps, class: "gaps" }), make("path", { d: trace, class: "trace" }));
  return svg;
}

function addProbe(node, { rows, columns, channels, axes, plane }, values) {
  node.addEventListener("pointermove", ({ clientX, clientY }) => {
    const box = node.getBoundingClientRect();
    const pick = (part, { length }) => Math.min(Math.max(Math.floor(part * length), 0), length - 1);
    const row = pick((clientY - box.top) / box.height, rows);
    const column = pick((clientX - box.left) / box.width, columns);
    const index = plane.split(", ");
    [rows[row], columns[column]].slice(2 - axes.length).forEach((at, i) => (index[axes[i]] = at));
    const first = (row * columns.length + column) * channels;
    const found = values.slice(first, first + channels).map((value) => number(value, 6));
    setText($("probe"), `[${index.join(", ")}] = ${found.join(", ")}`);
  });
  node.addEventListener("pointerleave", () => setText($("probe"), ""));
}

function caption({ picture, shape, dtype }) {
  const { kind, plane, rows, columns } = picture;
  const whole = shape.every((length, axis) => length === 1 || plane.split(", ")[axis] === ":");
  const thinned = rows.at(-1) >= rows.length || columns.at(-1) >= columns.length;
  return [
    { line: "Values", heatmap: shape.length ? "Heat map" : "Value", image: "Image" }[kind],
    whole ? "" : ` of [${plane}]`,
    dtype.startsWith("complex") ? ", magnitudes" : "",
    thinned ? `, sampled to ${kind === "line" ? "" : `${rows.length} × `}${columns.length}` : "",
  ].join("");
}

function drawStatistics(found, range) {
  const { histogram, min, max } = found;
  const tallest = Math.max(...histogram);
  const edge = (i) => min * (1 - i / histogram.length) + max * (i / histogram.length);
  const bars = histogram.map((n, i) => {
    const bar = el("span", "");
    bar.style.setProperty("--height", n ? `max(2px, ${(100 * n) / tallest}%)` : "0px");
    if (range) bar.style.setProperty("--colour", css(colour(edge(i + 0.5), range)));
    bar.title = `${number(edge(i))} to ${number(edge(i + 1))}: ${count(n, "value")}`;
    return bar;
  });
  $("histogram").replaceChildren(...bars);
  $("histogram").hidden = !bars.length;
  setText($("sampled"), `${found.sampled ? "A sample of" : "From"} ${count(found.count, "value")}`);
  const figures =
    min === null ? [] : ["min", "max", "mean", "std"].map((k) => [k, number(found[k])]);
  const odd = [
    ["NaN", found.nan],
    ["infinite", found.infinite],
  ].filter(([, n]) => n);
  const flagged = odd.map(([label, n]) => [
    label,
    el("span", "not-finite", n.toLocaleString("en")),
  ]);
  setFacts($("statistics"), [...figures, ...flagged]);
}

export function drawPreview(preview) {
  const { picture, statistics } = preview;
  $("summary").hidden = !picture;
  setText($("probe"), "");
  setText($("caption"), picture ? caption(preview) : "");
  if (!picture) {
    $("picture").replaceChildren(el("p", "notice", "This view has no elements."));
    return;
  }
  const values = picture.values.map(Number); // NaN and the infinities come as text
  const range = rangeOf(values, statistics);
  let node;
  if (picture.channels === 1 && picture.rows.length <= 12 && picture.columns.length <= 8) {
    node = cells(picture, values, range);
  } else {
    node =
      picture.kind === "line" ? line(values, range) : raster(picture, values, range, preview.dtype);
  }
  node.setAttribute("role", "img");
  node.setAttribute("aria-label", caption(preview));
  addProbe(node, picture, values);
  $("picture").replaceChildren(node);
  drawStatistics(statistics, node.matches(".image, svg") ? null : range);
}
