// Code that gets the open view. Every name in it is quoted for its language.

import { address, token } from "./api.js";
import { $, setText } from "./dom.js";

const python = JSON.stringify;
const shell = (text) => (/^[\w/.:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

let snippets = { python: "", curl: "" };
let language = "python";

export function setSnippets({ name, member, slice }, view, keys) {
  const steps =
    keys.map((key) => `[${python(key)}]`).join("") + (slice ? `.slice(${python(slice)})` : "");
  const variable = view.kind === "bundle" ? "bundle" : "tensor";
  // .npy has no way to name these types.
  let format = view.dtype?.startsWith("float8") ? "raw" : "npy";
  if (view.kind === "bundle" || view.dtype === "bfloat16") format = "safetensors";
  const url = address("data", name, { member, slice, format });
  const header = `-H "Authorization: Bearer $(tensorlib token --store ${shell(view.store)})"`;
  snippets = {
    python: [
      "import tensorlib",
      `store = tensorlib.connect(${python(view.store)})`,
      `${variable} = store.get(${python(name)})${steps}`,
      `${view.kind === "bundle" ? "arrays" : "array"} = ${variable}.numpy()  # no copy; or .torch(), .jax()`,
    ].join("\n"),
    curl: [
      `curl --fail -o ${variable}.${format}`,
      ...(token() ? [header] : []),
      shell(url.href),
    ].join(" \\\n  "),
  };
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
