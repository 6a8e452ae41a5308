// The panels for a queue, and for a channel with a live picture of its newest message.

import { get } from "./api.js";
import { deleteButton } from "./deleting.js";
import { $, age, el, setChildren, setFacts, setText, shape, size, visible, when } from "./dom.js";
import { PAGE_ROWS } from "./grid.js";
import { drawEntries, drawValue, say, setMembers, setTags, showParts, SIDE } from "./panel.js";

const STATE_MS = 1000; // the state names processes, which costs the service more than a picture

const whole = (n) => n?.toLocaleString("en") ?? "unknown";

export const subscriber = ({ kind, name, pid }) =>
  name === null ? `${kind}, pid ${pid ?? "unknown"}` : visible(name);

function drawNothing(at, why) {
  drawValue({ ...at, member: null }, {});
  setMembers([]);
  drawEntries("metadata", {});
  setText($("waiting"), why);
}

export async function loadQueue(at, asked, signal, drawn) {
  const queue = await get("queues", at.queue, {}, signal);
  signal.throwIfAborted();
  showParts();
  setTags(["queue"]);
  drawNothing(at, "");
  drawEntries("values", {});
  setText($("layout-title"), "State");
  setFacts($("layout"), [
    ["waiting", whole(queue.length)],
    ["claimed", whole(queue.claimed)],
    ["limit", queue.maxsize ? whole(queue.maxsize) : "none"],
    ["size", size(queue.size)],
    ...(queue.created === null ? [] : [["oldest item", `${age(queue.created)} old`]]),
  ]);
  drawn(
    queue.length || queue.claimed || queue.maxsize ? { route: "queues", name: at.queue } : null,
  );
}

let channel = null;
let stateAt = 0;
let message = null; // the one that is drawn
let first = null; // the member that opens if none is chosen
let refused = null; // how many messages were sent when the newest could not be drawn

async function newest(at, exact) {
  const { slice, take, start } = at;
  const query = { slice, take, start, side: SIDE, rows: PAGE_ROWS, exact };
  const ask = (member) =>
    get("message-previews", at.channel, { ...query, member, newer_than: message?.number ?? 0 });
  let member = at.member ?? first;
  let found = await ask(member).catch((error) => {
    if (error.status !== 404 || member === at.member) throw error;
    return ask((member = null)); // the messages have changed their form
  });
  // Images of one height make a table, but are better looked at one by one.
  const isData =
    found?.preview?.grid?.columns.some(({ type }) => !/\].*\]$/.test(type)) ?? found?.preview;
  if (member === null && found?.members.length && !isData)
    found = await ask((member = found.members[0]));
  return found && { ...found, member };
}

// Tells whether more messages may come.
export async function loadChannel(at, asked, signal, drawn) {
  if (asked) [message, first, refused] = [null, null, null];
  if (asked || !channel || performance.now() > stateAt + STATE_MS) {
    const found = await get("channels", at.channel, {}, signal).catch((error) => {
      if (error.status !== 404) throw error;
    });
    signal.throwIfAborted();
    if (found?.created !== channel?.created) message = null; // it was made anew
    [channel, stateAt] = [found, performance.now()];
  }
  if (!channel) {
    say("No channel has this name now. It will show when it is made.");
    return drawn(null);
  }
  let [found, fault] = [null, null];
  try {
    if (refused !== channel.sent) found = await newest(at, asked === "exact" || null);
  } catch (error) {
    if (![400, 404, 410, 413, 422].includes(error.status)) throw error;
    if (error.status !== 410) fault = error.message;
  }
  signal.throwIfAborted();
  if (found) [message, first, refused] = [found, found.member, null];
  if (fault) [message, refused] = [null, channel.sent];
  const isEmpty = !message && refused === null;
  showParts("subscriptions-part", isEmpty && "waiting");
  if (found) {
    const { preview, member, members, metadata } = found;
    const length = preview?.grid
      ? Math.max(preview.grid.count, (preview.grid.rows[0] ?? 0) + 1)
      : null;
    drawValue({ ...at, member }, { preview, length });
    setMembers(member === null ? [] : members.map((name) => ({ name })));
    drawEntries("metadata", metadata);
    $("exact").hidden = !preview?.statistics?.sampled;
  } else if (isEmpty) {
    drawNothing(
      at,
      channel.finished ? "No message is left to show." : "Waiting for the next message…",
    );
  } else if (fault) {
    drawNothing(at, "");
    drawValue(at, { fault });
  }
  drawChannel();
  drawn({ route: "channels", name: at.channel }, !channel.finished);
  return !channel.finished;
}

function drawChannel() {
  const { name, subscriptions, finished } = channel;
  setTags([
    finished ? "finished channel" : "channel",
    ...(message ? [`message ${message.number}`] : []),
  ]);
  drawEntries("values", {});
  const tensor = message?.preview?.picture && message.preview;
  setText($("layout-title"), "State");
  setFacts($("layout"), [
    ...(tensor
      ? [
          ["shape", shape(tensor.shape)],
          ["dtype", tensor.dtype],
        ]
      : []),
    ["sent", whole(Math.max(channel.sent, message?.number ?? 0))],
    ["unread", `${whole(channel.unread)} of ${whole(channel.depth)}`],
    ["senders", whole(channel.senders)],
    ["size", size(channel.size)],
    ...(channel.created === null ? [] : [["created", when(channel.created)]]),
  ]);
  const row = (tag, [title, ...others]) =>
    el("tr", "", el(tag, "", title), ...others.map((one) => el(tag, "number", one)));
  const lines = subscriptions.map((one) => {
    const target = { route: "channels", name, query: { subscription: one.name } };
    const named =
      one.name === null
        ? ["", "", ""]
        : [whole(one.workers), whole(one.claimed), deleteButton(target)];
    return row("td", [subscriber(one), whole(one.lag), whole(one.missed), ...named]);
  });
  const heads = row("th", ["Subscriber", "Lag", "Missed", "Workers", "Claimed", ""]);
  const table = el("table", "", el("thead", "", heads), el("tbody", "", ...lines));
  setChildren($("subscriptions"), [lines.length ? table : el("p", "muted", "Nobody subscribes.")]);
}
