// Deleting, after a question. A sign-in link's token only reads, so this may ask for the full one,
// which serves for that one request and is not kept.

import { asToken, remove, session, token } from "./api.js";
import { $, el, setText, visible } from "./dom.js";

let pending = null;

// What a target is called, and what deleting it costs.
function describe({ route, name, title, query, version }) {
  const quoted = `“${visible(title ?? name)}”`;
  if (query) {
    const what = `the subscription “${visible(query.subscription)}” of ${quoted}`;
    return [what, "It loses its place and its unread messages, and senders no longer wait for it."];
  }
  return {
    tensors: [
      `version ${version} of ${quoted}`,
      "Its memory is freed once no process or link holds it.",
    ],
    queues: [`the queue ${quoted}`, "The items in it are lost."],
    channels: [`the channel ${quoted}`, "Its unread messages and its subscriptions are lost."],
    drafts: [`the draft ${quoted}`, "What was written to it is lost."],
  }[route];
}

// A target has a `route` and a `name`, and perhaps a `query`, a `version` or a `title` to show.
export function askToDelete(target) {
  pending = target;
  const [what, cost] = describe(target);
  setText($("confirm-title"), `Delete ${what}?`);
  setText($("confirm-text"), cost);
  setText($("confirm-error"), "");
  $("confirm").showModal();
}

export function deleteButton(target) {
  const button = el("button", "small danger", "Delete");
  button.ariaLabel = `Delete ${describe(target)[0]}`;
  button.dataset.target = JSON.stringify(target);
  return button;
}

addEventListener("click", ({ target: { dataset } }) => {
  if (dataset?.target) askToDelete(JSON.parse(dataset.target));
});
$("confirm-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const typed = $("full-token").value.trim();
  $("confirmed").disabled = true;
  try {
    await remove(pending, typed ? asToken(typed) : token());
    $("confirm").close();
  } catch (error) {
    const refusal = {
      401: "The service does not accept that token.",
      403: "Deleting takes the full token. Paste what “tensorlib token” prints.",
      412: "It was replaced meanwhile, so nothing was deleted.",
    }[error.status];
    setText($("confirm-error"), refusal ?? `Could not delete it: ${error.message}`);
    if (error.status === 403) $("full-token-part").hidden = false;
    $("full-token").focus();
  }
  $("confirmed").disabled = false;
  session.dispatchEvent(new Event("changed"));
});
$("cancel").addEventListener("click", () => $("confirm").close());
$("confirm").addEventListener("close", () => ($("full-token").value = ""));
