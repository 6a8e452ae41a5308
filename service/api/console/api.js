// The service's HTTP interface. The token stays in this tab, and is sent only as a header.

const KEY = "tensorlib-token";

export const session = new EventTarget(); // "refused", and "changed" after a delete
export const token = () => sessionStorage.getItem(KEY);
export const setToken = (text) => sessionStorage.setItem(KEY, text);
export const dropToken = () => sessionStorage.removeItem(KEY);

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status; // 0 if there was no answer
  }
}

export function address(route, name, query = {}) {
  const parts = name === null ? [] : name.split("/").map(encodeURIComponent);
  // A browser resolves "." and ".." in a path, which would lead to another name.
  const slash = parts.some((part) => /^\.\.?$/.test(part)) ? "%2F" : "/";
  const url = new URL(`v1/${[route, ...parts].join(slash)}`, document.baseURI);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  return url;
}

const headers = (bearer = token()) => (bearer ? { Authorization: `Bearer ${bearer}` } : {});

// An integer that a double would round becomes a BigInt. A reviver is slow, so few texts get one.
function parse(text) {
  if (!/[:,[]-?\d{16,}[,\]}]/.test(text)) return JSON.parse(text);
  return JSON.parse(text, (_, value, context) =>
    Math.abs(typeof value === "number" && value) >= 2 ** 53 && /^-?\d+$/.test(context?.source)
      ? BigInt(context.source)
      : value,
  );
}

// Gives null for a reply that has no body.
async function request(url, options) {
  let response, body;
  try {
    response = await fetch(url, { cache: "no-store", ...options });
    body = response.status === 204 ? null : parse(await response.text());
  } catch {
    throw new Problem(0, "the service does not answer");
  }
  if (!response.ok) throw new Problem(response.status, body.detail);
  return body;
}

export async function get(route, name = null, query = {}, signal = null) {
  const offered = token();
  try {
    return await request(address(route, name, query), { headers: headers(), signal });
  } catch (error) {
    if (error.status === 401 && offered === token()) session.dispatchEvent(new Event("refused"));
    throw error;
  } finally {
    if (offered !== token()) throw new Problem(401, "signed out meanwhile");
  }
}

export function remove({ route, name, query, version }, bearer) {
  const condition = version ? { "If-Match": `"${version}"` } : {};
  return request(address(route, name, query), {
    method: "DELETE",
    headers: { ...headers(bearer), ...condition },
    signal: AbortSignal.timeout(30_000),
  });
}

// Anything else cannot be a token, and fetch would refuse it as a header.
export const asToken = (text) => (/^[!-~]+$/.test(text) ? text : "-");

// EventSource cannot send a header. Which names changed does not matter: the page asks again.
export async function follow(signal, changed) {
  try {
    const response = await fetch(address("events", null), { headers: headers(), signal });
    const reader = response.body.getReader();
    while (response.ok && !(await reader.read()).done) changed();
  } catch {
    // Aborted, or the service went away; the caller tries again.
  }
}
