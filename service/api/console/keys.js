// Tables for the keyboard: each is one stop for Tab, and the arrows move within it.

const known = new WeakSet();

function step(event) {
  const links = [...event.currentTarget.querySelectorAll("a")];
  const at = links.indexOf(event.target);
  const to = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: links.length - 1 }[event.key];
  if (at < 0 || to === undefined || event.altKey) return;
  event.preventDefault();
  links[to]?.focus();
}

// Call it after each drawing.
export function oneStop(table) {
  const links = [...table.querySelectorAll("a")];
  const focused = links.find((link) => link === document.activeElement);
  const stop = focused ?? table.querySelector(".chosen a") ?? links[0];
  for (const link of links) link.tabIndex = link === stop ? 0 : -1;
  if (known.has(table)) return;
  known.add(table);
  table.addEventListener("keydown", step);
  table.addEventListener("focusin", () => oneStop(table));
}

// A click anywhere in a row follows its link, unless it has selected some text.
export function clickRows(table) {
  table.addEventListener("click", ({ target }) => {
    if (target.closest("a") || !getSelection().isCollapsed) return;
    const link = target.closest("tr")?.querySelector("a");
    if (link) location.hash = link.hash;
  });
}
