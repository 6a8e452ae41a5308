// Drawing a preview: a heat map, an image or a line, and the histogram that is also its legend.

import { framed, indexTicks, share, valueTicks } from "./axes.js";
import { $, count, el, setChildren, setFacts, setText } from "./dom.js";
import { apart, exact, isFinite, read, rounded } from "./numbers.js";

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
const LINE_CHARACTERS = 48; // that fit across the picture
const MOST_RINGS = 32;

const css = (rgb) => `rgb(${rgb.join(" ")})`;

let drawn = null; // what the pointer reads from

function colour(part) {
  const at = Math.min(Math.max(part || 0, 0), 1) * (RAMP.length - 1);
  const i = Math.min(Math.floor(at), RAMP.length - 2);
  return RAMP[i].map((from, c) => Math.round(from + (RAMP[i + 1][c] - from) * (at - i)));
}

// The picture with its numbers read. With no envelope, each cell is its own least and greatest.
function prepare({ picture, statistics, shape, dtype }) {
  const { envelope, axes, channels } = picture;
  const values = picture.values.map(read);
  const [low, high] = envelope
    ? [envelope.low.map(read), envelope.high.map(read)]
    : [values, values];
  const range = [statistics.min ?? Infinity, statistics.max ?? -Infinity];
  for (let i = 0; i < low.length; i++) {
    if (isFinite(low[i]) && low[i] < range[0]) range[0] = low[i];
    if (isFinite(high[i]) && high[i] > range[1]) range[1] = high[i];
  }
  const odd = new Set(envelope?.not_finite);
  if (!envelope)
    values.forEach((value, i) => isFinite(value) || odd.add(Math.floor(i / channels)));
  const [height, width] = [1, 1, ...axes.map((axis) => Number(shape[axis]))].slice(-2);
  const [rows, columns] = [picture.rows.map(Number), picture.columns.map(Number)];
  const outliers = []; // an image's cells that hide a value far beyond black or white
  const figures = { values, low, high, range, odd, outliers };
  return { ...picture, ...figures, rows, columns, height, width, dtype };
}

const textAt = ({ complex, values, dtype }, i) => complex?.[i] ?? exact(values[i], dtype);

function cells(plot) {
  const { values, range, columns, dtype } = plot;
  const full = values.map((_, i) => textAt(plot, i));
  const fits = full.every((text) => (text.length + 1) * columns.length <= LINE_CHARACTERS);
  const texts = fits || plot.complex ? full : apart(values, dtype);
  const grid = el("div", "cells");
  grid.style.gridTemplateColumns = `repeat(${columns.length}, 1fr)`;
  values.forEach((value, i) => {
    const part = isFinite(value) ? share(value, range) : null;
    const cell = el("span", part >= 0.5 ? "on-light" : "", texts[i]);
    cell.style.background = css(part === null ? NOT_FINITE : colour(part));
    grid.append(cell);
  });
  return [grid, texts.some((text, i) => text !== full[i]) ? "rounded" : ""];
}

function raster({ rows, columns }, pixelAt) {
  const canvas = el("canvas", "");
  [canvas.width, canvas.height] = [columns.length, rows.length];
  const image = new ImageData(columns.length, rows.length);
  for (let i = 0; i < rows.length * columns.length; i++) {
    image.data[4 * i + 3] = 255;
    image.data.set(pixelAt(i), 4 * i);
  }
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// One cell among thousands is too small to notice.
function rings({ rows, columns }, marked) {
  if (marked.length > MOST_RINGS || rows.length * columns.length <= 10_000) return [];
  return marked.map((i) => {
    const ring = el("span", "ring");
    ring.style.left = `${(100 * ((i % columns.length) + 0.5)) / columns.length}%`;
    ring.style.top = `${(100 * (Math.floor(i / columns.length) + 0.5)) / rows.length}%`;
    return ring;
  });
}

function heatMap(plot, { mean }) {
  const { low, high, range, odd, rows, columns, height, width } = plot;
  // Each cell shows the value that is farthest from the mean, so that no outlier is lost.
  const middle = Number(range[0]) < mean && mean < range[1] ? share(mean, range.map(Number)) : 0.5;
  const canvas = raster(plot, (i) => {
    if (odd.has(i)) return NOT_FINITE;
    const [least, most] = [share(low[i], range), share(high[i], range)];
    return colour(middle - least > most - middle ? least : most);
  });
  const note = plot.envelope
    ? `the most extreme in each of ${rows.length} × ${columns.length} cells`
    : "";
  return [framed([canvas, ...rings(plot, [...odd])], indexTicks(height), indexTicks(width)), note];
}

const isNear = (low, high, [black, white]) =>
  low >= black - (white - black) / 5 && high <= white + (white - black) / 5;

// The values that are black and white. An image's own extremes would change its colours, so they
// serve only where it fits none of the usual scales.
function levelsOf({ dtype, values }) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values.filter(isFinite).map(Number))
    [low, high] = [Math.min(low, value), Math.max(high, value)];
  const near = (...levels) => isNear(low, high, levels);
  if (dtype === "uint8" || (high > 16 && near(0, 255))) return [0, 255];
  if (near(0, 1)) return [0, 1];
  if (near(-1, 1)) return [-1, 1];
  return [Math.min(low, 0), Math.max(high, 0)];
}

function image(plot) {
  const { values, low, high, odd, outliers, channels, height, width, dtype, envelope } = plot;
  const levels = levelsOf(plot);
  const canvas = raster(plot, (i) => {
    if (odd.has(i)) return NOT_FINITE;
    if (envelope && !isNear(low[i], high[i], levels)) outliers.push(i);
    const own = values.slice(i * channels, (i + 1) * channels);
    return own.map((one) => 255 * share(Number(one), levels));
  });
  const node = el("div", "image", canvas, ...rings(plot, [...odd]), ...rings(plot, outliers));
  node.style.setProperty("--ratio", Math.min(Math.max(width / height, 0.1), 10));
  const [black, white] = apart(levels, dtype);
  const beyond = outliers.length ? `, with outliers in ${count(outliers.length, "cell")}` : "";
  return [node, dtype === "uint8" ? "" : `black at ${black} and white at ${white}${beyond}`];
}

function line({ low, high, range, odd, width, dtype, envelope }) {
  const make = (tag, attributes) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    return node;
  };
  const placeOf = (value) => 0.96 - 0.92 * share(value, range);
  const point = (values, i) => `${i + 0.5} ${(100 * placeOf(values[i])).toFixed(2)}`;
  // Each run of finite values is one outline: forth along the greatest, and back along the least.
  let [trace, run] = ["", []];
  for (let i = 0; i <= low.length; i++) {
    if (isFinite(low[i])) run.push(i);
    else if (run.length) {
      const forth = run.map((at) => point(high, at));
      trace += `M${[...forth, ...run.reverse().map((at) => point(low, at))].join("L")}Z`;
      run = [];
    }
  }
  const ticks = valueTicks(range, dtype, placeOf);
  const svg = make("svg", { viewBox: `0 0 ${low.length} 100`, preserveAspectRatio: "none" });
  const paths = {
    rules: ticks.map(([, at]) => `M0 ${100 * at}H${low.length}`).join(""),
    trace,
    gaps: [...odd].map((i) => `M${i + 0.5} 0V100`).join(""),
  };
  svg.append(...Object.entries(paths).map(([name, d]) => make("path", { d, class: name })));
  const what = envelope?.sampled ? "a sample from each" : "each";
  const note = envelope ? `from min to max in ${what} of ${count(low.length, "interval")}` : "";
  return [framed([svg], ticks, indexTicks(width)), note];
}

function probe({ target, clientX, clientY }) {
  const node = target.closest("canvas, svg, .cells:has(span:hover)");
  if (!node) return setText($("probe"), "");
  const { rows, columns, channels, axes, plane, height, width, dtype } = drawn;
  const box = node.getBoundingClientRect();
  const pick = (part, { length }) => Math.min(Math.max(Math.floor(part * length), 0), length - 1);
  const [down, across] = [(clientY - box.top) / box.height, (clientX - box.left) / box.width];
  const at = target.matches(".cells span")
    ? [...node.children].indexOf(target) // these differ in width
    : pick(down, rows) * columns.length + pick(across, columns);
  const [row, column] = [Math.floor(at / columns.length), at % columns.length];
  // A pixel of an image reads as its colour, unless it stands for something that is marked.
  const isMarked = drawn.odd.has(at) || drawn.outliers.includes(at);
  const envelope = (channels === 1 || isMarked) && drawn.envelope;
  const span = (starts, i, end) => {
    const stop = starts[i + 1] ?? end;
    return envelope && stop > starts[i] + 1 ? `${starts[i]}:${stop}` : starts[i];
  };
  const index = plane.split(", ");
  const spans = [span(rows, row, height), span(columns, column, width)];
  spans.slice(2 - axes.length).forEach((at, i) => (index[axes[i]] = at));
  let found = Array.from({ length: channels }, (_, c) => textAt(drawn, at * channels + c));
  if (envelope) {
    const ends = new Set([drawn.low[at], drawn.high[at]].map((value) => exact(value, dtype)));
    found = isFinite(drawn.low[at]) ? [[...ends].join(" to ")] : [];
    if (drawn.odd.has(at)) found.push("not finite");
  }
  setText($("probe"), `[${index.join(", ")}] = ${found.join(", ")}`);
}

function caption({ kind, plane, rows, columns, height, width, envelope, dtype }, shape, note) {
  const whole = shape.every((length, axis) => length === 1 || plane.split(", ")[axis] === ":");
  const title = { line: "Values", heatmap: shape.length ? "Heat map" : "Value", image: "Image" };
  const thinned =
    (kind === "image" || !envelope) && (rows.length < height || columns.length < width);
  return [
    title[kind] + (whole ? "" : ` of [${plane}]`),
    dtype.startsWith("complex") && "by magnitude",
    thinned && `sampled to ${rows.length} × ${columns.length}`,
    note,
  ]
    .filter(Boolean)
    .join(", ");
}

function drawStatistics(found, dtype, range) {
  const { histogram, min, max, mean, std } = found;
  const tallest = Math.max(...histogram);
  const ends = [min, max].map(Number);
  const edge = (i) => ends[0] * (1 - i / histogram.length) + ends[1] * (i / histogram.length);
  const edges = apart(Array.from({ length: histogram.length + 1 }, (_, i) => edge(i)));
  const parts = range && histogram.length ? [share(min, range), share(max, range)] : null;
  const bars = histogram.map((n, i) => {
    const bar = el("span", "");
    bar.style.setProperty("--height", n ? `max(2px, ${(100 * n) / tallest}%)` : "0px");
    const part = parts && parts[0] + ((parts[1] - parts[0]) * (i + 0.5)) / histogram.length;
    if (parts) bar.style.setProperty("--colour", css(colour(part)));
    bar.title = `${edges[i]} to ${edges[i + 1]}: ${count(n, "value")}`;
    return bar;
  });
  setChildren($("histogram"), bars);
  $("histogram").hidden = !bars.length;
  const all = found.count === 1 ? "From" : "From all";
  setText($("sampled"), `${found.sampled ? "A sample of" : all} ${count(found.count, "value")}`);
  const figures = [];
  if (min !== null) {
    // The mean has enough digits to place it within the spread.
    const digits = Math.ceil(Math.log10(Math.abs(mean) / std || 1)) + 4;
    const [least, most] = [exact(min, dtype), exact(max, dtype)];
    const middle = min === max ? least : rounded(mean, Math.min(Math.max(digits, 6), 17));
    figures.push(["min", least], ["max", most], ["mean", middle], ["std", rounded(std, 6)]);
  }
  for (const [label, n] of Object.entries({ NaN: found.nan, infinite: found.infinite })) {
    if (n) figures.push([label, el("span", "not-finite", n.toLocaleString("en"))]);
  }
  setFacts($("statistics"), figures);
}

export function drawPreview(preview) {
  const { picture, statistics, shape, dtype } = preview;
  $("summary").hidden = !picture;
  setText($("probe"), "");
  if (!picture) {
    setText($("caption"), "");
    $("picture").replaceChildren(el("p", "notice", "This view has no elements."));
    return;
  }
  drawn = prepare(preview);
  const isSmall = picture.channels === 1 && drawn.height <= 12 && drawn.width <= 8;
  const draw = isSmall ? cells : { line, heatmap: heatMap, image }[picture.kind];
  const [node, note] = draw(drawn, statistics);
  setText($("caption"), caption(drawn, shape, note));
  if (isSmall) {
    setChildren($("picture"), [node]);
  } else {
    Object.assign(node, { role: "img", ariaLabel: $("caption").textContent });
    $("picture").replaceChildren(node);
  }
  drawStatistics(statistics, dtype, [line, image].includes(draw) ? null : drawn.range);
}

$("picture").addEventListener("pointermove", probe);
$("picture").addEventListener("pointerleave", () => setText($("probe"), ""));
