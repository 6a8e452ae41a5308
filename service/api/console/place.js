// What is open is kept in the URL's fragment, so that links and the back button work.

export function place() {
  const found = new URLSearchParams(location.hash.slice(1));
  const keys = ["name", "member", "slice", "take", "start"];
  const at = Object.fromEntries(keys.map((key) => [key, found.get(key)]));
  return at.take === null ? at : { ...at, slice: null }; // the page has one box for both
}

export function linkTo(parts) {
  return `#${new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== null))}`;
}

// Takes the token of a sign-in link out of the address bar and the tab's history.
export function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token !== null) history.replaceState(null, "", linkTo(place()));
  return token;
}
