// Sending one request from the API page, and showing its reply as it comes.

import { token } from "./api.js";
import { el, size } from "./dom.js";

const SHOWN_CHARACTERS = 200_000;
const KEPT_BYTES = 256 << 20;

const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function compose({ path, values, body }) {
  const among = (place) => values.filter((each) => each.place === place);
  for (const { name, value } of among("path")) {
    // Slashes too, or the browser would resolve a name's ".." and ask for another name.
    path = path.replace(`{${name}}`, () => encodeURIComponent(value));
  }
  const url = new URL(`.${path}`, document.baseURI);
  for (const { name, value } of among("query")) url.searchParams.append(name, value);
  const headers = among("header").map(({ name, value }) => [name, value]);
  if (body !== undefined) {
    const type = body instanceof File ? "octet-stream" : "json";
    headers.push(["Content-Type", `application/${type}`]);
  }
  return { url, headers };
}

function curl({ method, body }, url, headers) {
  const words = ["curl", "-X", method, '-H "Authorization: Bearer $(tensorlib token)"'];
  for (const [name, value] of headers) words.push("-H", quote(`${name}: ${value}`));
  if (body instanceof File) words.push("-T", quote(body.name));
  else if (body !== undefined) words.push("--data-raw", quote(body));
  return [...words, quote(url.href)].join(" ");
}

async function* chunksOf(response) {
  const reader = response.body?.getReader();
  try {
    for (let part; reader && !(part = await reader.read()).done; ) yield part.value;
  } finally {
    reader?.cancel().catch(() => {});
  }
}

async function showText(response, outcome) {
  const shown = outcome.appendChild(el("pre", "body"));
  const decoder = new TextDecoder();
  let length = 0;
  for await (const chunk of chunksOf(response)) {
    const text = decoder.decode(chunk, { stream: true });
    shown.append(text.slice(0, SHOWN_CHARACTERS - length));
    length += text.length;
    if (length > SHOWN_CHARACTERS) throw new Error("The rest is too long to show; use curl.");
  }
}

async function offerFile(response, outcome, name) {
  const parts = [];
  let length = 0;
  for await (const chunk of chunksOf(response)) {
    length += chunk.length;
    if (length > KEPT_BYTES) throw new Error(`The body is over ${size(KEPT_BYTES)}; use curl.`);
    parts.push(chunk);
  }
  if (!length) return;
  const href = URL.createObjectURL(new Blob(parts, { type: "application/octet-stream" }));
  outcome.append(Object.assign(el("a", "", `Save ${size(length)}`), { href, download: name }));
}

export async function send(request, outcome, signal) {
  const { url, headers } = compose(request);
  for (const link of outcome.querySelectorAll("a")) URL.revokeObjectURL(link.href);
  outcome.replaceChildren(el("pre", "command", curl(request, url, headers)));
  if (token()) headers.push(["Authorization", `Bearer ${token()}`]);
  try {
    const { method, body } = request;
    const response = await fetch(url, { method, headers, body, signal, cache: "no-store" });
    outcome.append(
      el("strong", response.ok ? "" : "error", `${response.status} ${response.statusText}`),
      el("pre", "muted", [...response.headers].map((pair) => pair.join(": ")).join("\n")),
    );
    if (/text|json/.test(response.headers.get("content-type"))) await showText(response, outcome);
    else await offerFile(response, outcome, decodeURIComponent(url.pathname.split("/").pop()));
  } catch (error) {
    if (!signal.aborted) outcome.append(el("p", "error", error.message));
  }
}
