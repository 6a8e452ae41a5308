// The service's HTTP interface. The token stays in this tab, and is sent only as a header.

const KEY = "tensorlib-token";

export const session = new EventTarget(); // "refused", "lost" and "answered"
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
  const path = name === null ? "" : `/${name.split("/").map(encodeURIComponent).join("/")}`;
  const url = new URL(`v1/${route}${path}`, document.baseURI);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null));
  return url;
}

const headers = () => (token() ? { Authorization: `Bearer ${token()}` } : {});

export async function get(route, name = null, query = {}) {
  const offered = token();
  let response, body;
  try {
    response = await fetch(address(route, name, query), { headers: headers(), cache: "no-store" });
    body = await response.json();
  } catch {
    session.dispatchEvent(new Event("lost"));
    throw new Problem(0, "the service does not answer");
  }
  if (offered !== token()) throw new Problem(401, "signed out meanwhile");
  session.dispatchEvent(new Event(response.status === 401 ? "refused" : "answered"));
  if (!response.ok) throw new Problem(response.status, body.detail);
  return body;
}

// For work that the next refresh repeats anyway.
export function ignoreProblem(error) {
  if (!(error instanceof Problem)) throw error;
}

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
