// A user's program. Its only knowledge of the service is api.d.ts, which test_typescript.py
// generates from the OpenAPI document. That test checks what each function returns.
import createClient from "openapi-fetch";
import type { components, paths } from "./api.js";

type Client = ReturnType<typeof createClient<paths>>;
type Schemas = components["schemas"];

const at = (name: string) => ({ path: { name } });
const bytes = (buffer?: ArrayBuffer) => [...new Uint8Array(buffer!)];

async function reading(api: Client) {
  const body = { data: [[1, 2], [3, 4], [5, 6]], dtype: "uint8", metadata: { epoch: 3 } };
  const made = (await api.PUT("/v1/tensors/{name}", { params: at("ts/é"), body })).data!;
  const view = await api.GET("/v1/tensors/{name}", {
    params: { ...at("ts/é"), query: { slice: "::-1, 0" } },
  });
  const rows = await api.GET("/v1/data/{name}", {
    params: { ...at("ts/é"), query: { take: "2,0", format: "raw" } },
    parseAs: "arrayBuffer",
  });
  const range = await api.GET("/v1/data", {
    params: {
      query: { handle: view.data!.handle, format: "raw" },
      header: { range: "bytes=1-", "if-range": `"${made.version}"` },
    },
    parseAs: "arrayBuffer",
  });
  const members = await api.GET("/v1/data/{name}", {
    params: { ...at("table"), query: { member: ["y", "x"], slice: "1:2", format: "json" } },
  });
  const queried = await api.POST("/v1/query", {
    params: { query: { format: "json" } },
    body: [{ name: "ts/é", take: [1] }, { name: "table", member: "x", take: [2, 2], key: "x" }],
  });
  const notNewer = await api.GET("/v1/tensors/{name}", {
    params: { ...at("ts/é"), query: { newer_than: made.version, wait: 0.01 } },
  });
  const missing = await api.GET("/v1/tensors/{name}", { params: at("none") });
  const listing = await api.GET("/v1/tensors", { params: { query: { prefix: "ts/" } } });
  return {
    metadata: made.metadata,
    strides: view.data?.byte_strides,
    rows: [rows.response.headers.get("Tensorlib-Shape"), bytes(rows.data)],
    range: [range.response.status, bytes(range.data)],
    members: members.data,
    queried: queried.data,
    notNewer: notNewer.response.status,
    missing: missing.error?.type,
    names: listing.data?.tensors.map((each) => each.name),
  };
}

async function writing(api: Client) {
  const body = { name: "draft", members: { w: { shape: [2, 2], dtype: "uint8" } } };
  const path = { id: (await api.POST("/v1/drafts", { body })).data!.id };
  await api.PUT("/v1/drafts/{id}", {
    params: { path, query: { member: "w", slice: "1" } },
    body: { data: [8, 9], dtype: "uint8" },
  });
  await api.POST("/v1/drafts/{id}/seal", { params: { path }, body: { mutable: true } });
  await api.PUT("/v1/data/{name}", {
    params: { ...at("draft"), query: { member: "w", slice: "0, 0" } },
    body: { data: 7, dtype: "uint8" },
  });
  await api.PUT("/v1/tensors/{name}", {
    params: { ...at("view"), query: { from: "ts/é", slice: ":, 1" } },
  });
  await api.PATCH("/v1/tensors/{name}", {
    params: at("view"),
    body: { name: "column", metadata: { of: "ts/é" } },
  });
}

async function sending(api: Client) {
  await api.POST("/v1/channels/{name}", { params: at("ts"), body: { data: [4, 2] } });
  const { data } = await api.GET("/v1/messages/{name}", {
    params: { ...at("ts"), query: { format: "json" } },
  });
  await api.DELETE("/v1/channels/{name}", { params: at("ts") });
  return data;
}

async function queueing(api: Client) {
  await api.POST("/v1/queues/{name}", { params: at("jobs"), body: { data: [7], dtype: "uint8" } });
  const item = await api.POST("/v1/claims", {
    params: { query: { queue: "jobs", format: "raw" } },
    parseAs: "arrayBuffer",
  });
  const id = item.response.headers.get("Tensorlib-Claim")!;
  await api.DELETE("/v1/claims/{id}", { params: { path: { id } } });
  const state = (await api.GET("/v1/queues/{name}", { params: at("jobs") })).data!;
  return [bytes(item.data), state.length + state.claimed];
}

async function watching(api: Client) {
  const { data } = await api.GET("/v1/events", { parseAs: "stream" });
  const reader = data!.pipeThrough(new TextDecoderStream()).getReader();
  let text = (await reader.read()).value!;
  await api.DELETE("/v1/tensors/{name}", { params: at("table") });
  while (!text.includes("}")) text += (await reader.read()).value!;
  await reader.cancel();
  const event: Schemas["Event"] = JSON.parse(text.match(/^data: (.*)$/m)![1]!);
  return [event.kind, event.name];
}

// Never called: each of these must fail to compile.
export async function mistakes(api: Client, event: Schemas["Event"]) {
  // @ts-expect-error
  api.GET("/v1/data/{name}", { params: { ...at("a"), query: { format: "csv" } } });
  // @ts-expect-error
  api.POST("/v1/query", { body: { name: "a", take: "7,0" } });
  // @ts-expect-error
  (await api.GET("/v1/stats")).data?.used.toUpperCase();
  // @ts-expect-error
  return event.kind === "created";
}

export async function main(baseUrl: string, token: string) {
  const api = createClient<paths>({ baseUrl, headers: { Authorization: `Bearer ${token}` } });
  const read = await reading(api);
  await writing(api);
  const [message, item] = [await sending(api), await queueing(api)];
  return { ...read, message, item, event: await watching(api) };
}
