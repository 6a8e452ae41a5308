// Code that gets the open view. Every name in it is quoted for its language.

import { address, token } from "./api.js";
import { $, escaped, setText } from "./dom.js";
import { literal } from "./numbers.js";

const python = (value) => escaped(literal(value));
const shell = (text) => (/^[\w/.:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

let snippets = { python: "", curl: "" };
let language = "python";

// The service has accepted these as rows, so their numbers and colons are all that they mean.
function rowSteps({ slice, take }) {
  const numbers = (text) => text.replace(/-?\d+/g, BigInt);
  if (take !== null) return `.take([${numbers((take.match(/-?\d+/g) ?? []).join(", "))}])`;
  const index = slice && numbers(slice.replace(":::", ":").replace(/[^\d:-]/g, ""));
  return index ? `[${index}]` : "";
}

// Each of these gives a name for the value, the steps after `get`, a last line, and a format.

function forTensor({ slice }, { dtype }) {
  // .npy has no way to name these types.
  const format = dtype.startsWith("float8") ? "raw" : dtype === "bfloat16" ? "safetensors" : "npy";
  const steps = slice ? `.slice(${python(slice)})` : "";
  return ["tensor", steps, "array = tensor.numpy()  # no copy; or .torch(), .jax()", format];
}

function forColumn(at, { storage }) {
  const isArrow = storage.encoding === "arrow";
  const steps = rowSteps(at);
  let use = `array = column.${isArrow ? "arrow" : "numpy"}()  # no copy; or column[i], .tolist()`;
  if (steps) use = `${/[:(]/.test(steps) ? "rows" : "row"} = column${steps}`;
  return ["column", "", use, isArrow ? "arrow" : "npy"];
}

function forBundle(at, view, isTable) {
  const hasArrow = view.columns.some(({ storage }) => storage.encoding === "arrow");
  let format = view.columns.length ? "npz" : "safetensors";
  if (hasArrow) format = view.rows === null ? "json" : "arrow";
  if (view.pickled.length) format = null;
  if (isTable) {
    const steps = rowSteps(at);
    let use = "table = data.table()  # pyarrow, with no copy; or .pandas(), .rows[i]";
    if (steps) use = `${/[:(]/.test(steps) ? "rows" : "row"} = data.rows${steps}`;
    return ["data", "", use, format];
  }
  const isPlain = format === "safetensors";
  const use = isPlain
    ? "arrays = bundle.numpy()  # no copy; or .torch(), .jax()"
    : "keys = list(bundle)";
  return ["bundle", "", use, format];
}

function forPickled() {
  return [
    "pickled",
    "",
    "value = pickled.unpickle()  # runs code chosen by whoever stored it",
    null,
  ];
}

export function setSnippets(at, view, isTable) {
  const kinds = { tensor: forTensor, column: forColumn, bundle: forBundle, pickled: forPickled };
  const [variable, steps, use, format] = kinds[view.kind](at, view, isTable);
  const keys = view.keys.map((key) => `[${python(key)}]`).join("");
  const { name, member, slice, take } = at;
  // What has no values to download still has a descriptor.
  const url = format
    ? address("data", name, { member, slice, take, format })
    : address("tensors", name, { member });
  const lines = [`${variable} = store.get(${python(name)})${keys}${steps}`, use];
  compose(view.store, lines, url, format && `${variable}.${format}`);
}

function compose(store, lines, url, file) {
  const header = `-H "Authorization: Bearer $(tensorlib token --store ${shell(store)})"`;
  snippets = {
    python: ["import tensorlib", `store = tensorlib.connect(${python(store)})`, ...lines].join(
      "\n",
    ),
    curl: [
      file ? `curl --fail -o ${file}` : "curl --fail",
      ...(token() ? [header] : []),
      shell(url.href),
    ].join(" \\\n  "),
  };
  $("snippets").hidden = false;
  show(language);
}

function show(chosen) {
  language = chosen;
  setText($("snippet"), snippets[language]);
  for (const one in snippets) $(`show-${one}`).setAttribute("aria-pressed", one === language);
}

for (const one in snippets) $(`show-${one}`).addEventListener("click", () => show(one));

$("copy").addEventListener("click", async () => {
  let copied = true;
  try {
    await navigator.clipboard.writeText(snippets[language]);
  } catch {
    // Plain HTTP to another machine has no clipboard API.
    getSelection().selectAllChildren($("snippet"));
    copied = document.execCommand("copy");
  }
  setText($("copy"), copied ? "Copied" : "Press Ctrl-C");
  setTimeout(() => setText($("copy"), "Copy"), 1500);
});
