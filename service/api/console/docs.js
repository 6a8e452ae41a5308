// The OpenAPI document as a page, with a form for each route.

import { dropToken, setToken, token } from "./api.js";
import { $, el } from "./dom.js";
import { send } from "./trial.js";

let schemas = {};

const nameOf = (reference) => reference.split("/").pop();
const variants = (schema) => schema.anyOf ?? [schema];
const unlessNull = (schema) => variants(schema).find(({ type }) => type !== "null");
const joined = (parts) => parts.filter(Boolean).join(" · ");
const prose = (text) => text.split("`").map((part, n) => (n % 2 ? el("code", "", part) : part));

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema.$ref);
  if (schema.anyOf) return schema.anyOf.map(typeOf).join(" or ");
  if (schema.enum) return schema.enum.join(", ");
  if (schema.items) return `array of ${typeOf(schema.items)}`;
  return schema.format ?? schema.type ?? "any";
}

function rulesOf(schema) {
  const words = {
    minimum: "at least",
    exclusiveMinimum: "above",
    maximum: "at most",
    pattern: "matching",
  };
  return Object.keys(words)
    .filter((key) => key in schema)
    .map((key) => `${words[key]} ${schema[key]}`);
}

function facts(pairs) {
  const row = ([key, text]) => [el("dt", "", key), el("dd", "", ...prose(text))];
  return el("dl", "", ...pairs.flatMap(row));
}

function properties(schema) {
  const describe = ([key, field]) => [key, joined([typeOf(field), field.description])];
  return facts(Object.entries(schema.properties ?? {}).map(describe));
}

function field(name, control, hint) {
  control.setAttribute("aria-label", name);
  return el("label", "field", el("code", "", name), control, el("span", "muted", ...prose(hint)));
}

function controlFor({ schema, required }) {
  const kind = unlessNull(schema);
  const choices = kind.enum ?? (kind.type === "boolean" ? ["true", "false"] : null);
  if (choices) return el("select", "", ...["", ...choices].map((text) => el("option", "", text)));
  const control = el(kind.items ? "textarea" : "input");
  const placeholder = kind.items ? "One on each line" : String(schema.default ?? "");
  return Object.assign(control, { required, placeholder, spellcheck: false });
}

function parameterField(parameter, control) {
  const { name, schema, description, required } = parameter;
  const kind = unlessNull(schema);
  const hint = [description, typeOf(kind), ...rulesOf(kind), parameter.in, required && "required"];
  return field(name, control, joined(hint));
}

function bodyFields({ content }) {
  const schema = content["application/json"]?.schema ?? {};
  const text = Object.assign(el("textarea"), { rows: 3, spellcheck: false });
  text.value = schema.examples ? JSON.stringify(schema.examples[0]) : "";
  const file = Object.assign(el("input"), { type: "file" });
  const takesFile = "application/octet-stream" in content;
  return {
    nodes: [
      el("h3", "", "Body"),
      field("JSON", text, takesFile ? "Sent unless a file is chosen" : ""),
      properties(schema.$ref ? schemas[nameOf(schema.$ref)] : schema),
      ...(takesFile ? [field("file", file, "A file in a known format, or raw bytes")] : []),
    ],
    read: () => file.files[0] ?? text.value,
  };
}

function form(method, path, { parameters = [], requestBody }) {
  const controls = parameters.map(controlFor);
  const body = requestBody && bodyFields(requestBody);
  const stop = Object.assign(el("button", "", "Stop"), { type: "button", hidden: true });
  const outcome = el("div", "outcome");
  const node = el(
    "form",
    "",
    ...parameters.map((parameter, index) => parameterField(parameter, controls[index])),
    ...(body?.nodes ?? []),
    el("div", "actions", el("button", "primary", "Send"), stop),
    outcome,
  );
  let running = null;
  stop.addEventListener("click", () => running.abort());
  node.addEventListener("submit", async (event) => {
    event.preventDefault();
    running?.abort();
    const mine = (running = new AbortController());
    const values = parameters.flatMap((parameter, index) =>
      controls[index].value
        .split("\n")
        .filter(Boolean)
        .map((value) => ({ name: parameter.name, place: parameter.in, value })),
    );
    stop.hidden = false;
    await send({ method, path, values, body: body?.read() }, outcome, mine.signal);
    if (running === mine) stop.hidden = true;
  });
  return node;
}

function responses(operation) {
  const media = ([type, { schema }]) => (schema?.$ref ? `${type} (${typeOf(schema)})` : type);
  const describe = ([status, { description, content = {}, headers = {} }]) => [
    status,
    joined([
      description,
      status < 400 && Object.entries(content).map(media).join(", "),
      ...Object.entries(headers).map(([name, header]) => `\`${name}\`: ${header.description}`),
    ]),
  ];
  const list = facts(Object.entries(operation.responses).map(describe));
  return el("div", "", el("h3", "", "Responses"), list);
}

const card = (heading, ...parts) => el("details", "card", el("summary", "", ...heading), ...parts);

function route({ method, path, operation }) {
  const heading = [
    el("span", `tag ${method}`, method.toUpperCase()),
    el("code", "", path),
    el("span", "muted", operation.description ?? operation.summary),
  ];
  const node = card(heading, form(method.toUpperCase(), path, operation), responses(operation));
  return Object.assign(node, { id: operation.operationId });
}

function render({ info, paths, components }) {
  schemas = components.schemas;
  $("version").textContent = info.version;
  $("purpose").textContent = info.summary;
  const routes = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ method, path, operation })),
  );
  const tagOf = ({ operation }) => operation.tags?.[0] ?? "other";
  const main = document.querySelector("main");
  for (const tag of new Set(routes.map(tagOf))) {
    main.append(el("h2", "", tag), ...routes.filter((each) => tagOf(each) === tag).map(route));
  }
  main.append(el("h2", "", "Schemas"));
  for (const [name, schema] of Object.entries(schemas)) {
    main.append(card([el("code", "", name)], el("div", "", properties(schema))));
  }
}

$("token").value = token() ?? "";
$("token").addEventListener("input", () => {
  const text = $("token").value.trim();
  if (text) setToken(text);
  else dropToken();
});
try {
  render(await (await fetch("openapi.json")).json());
} catch (error) {
  $("failure").textContent = `The OpenAPI document cannot be shown: ${error.message}`;
}
