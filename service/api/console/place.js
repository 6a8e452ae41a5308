// The address holds all that is open, so that links, reloading and the back button work. Its
// fragment says what is looked at, and its query how the lists are set.

const SUBJECTS = ["name", "queue", "channel", "inventory"];

export function place() {
  const found = new URLSearchParams(location.hash.slice(1));
  const keys = [...SUBJECTS, "member", "slice", "take", "start"];
  const at = Object.fromEntries(keys.map((key) => [key, found.get(key)]));
  return at.take === null ? at : { ...at, slice: null }; // the page has one box for both
}

// A place without its member and its rows.
export const subject = (at) => Object.fromEntries(SUBJECTS.map((key) => [key, at[key]]));

export function linkTo(parts) {
  return `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== null))}`;
}

export const setting = (key) => new URLSearchParams(location.search).get(key) ?? "";

export function changeSettings(changes) {
  const url = new URL(location);
  for (const [key, value] of Object.entries(changes)) {
    if (value) url.searchParams.set(key, value);
    else url.searchParams.delete(key);
  }
  history.replaceState(null, "", url);
}

// Takes the token of a sign-in link out of the address bar and the tab's history.
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token !== null) history.replaceState(null, "", linkTo(place()));
  return token;
}
