// A chat completion's stream, which goes on from its last event whenever the connection breaks.

import { GatewayError, request } from "./api.js";

const PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 2000;
const PATIENCE_MS = 300_000; // without an event; a restart of `serve` loads the model again
// Reasons that pass. `cancelled` is not one: it means that another tab has taken the stream over.
const PASSING = new Set([
  "shut_down", "draining", "worker_lost", "no_workers", "no_registry", "unreachable", "unhealthy", "model_not_found",
  "overloaded", "rate_limit_exceeded", "concurrency_limit_exceeded", "request_timeout", "reader_stalled",
]);

export const mayPass = (error) =>
  error instanceof GatewayError && (error.code ? PASSING.has(error.code) : !(error.status < 500));

/**
 * Yields { worker } at each connection, { chunk, id } for each event, and { lost } with the error
 * before each new try. A request that no worker has accepted yet is not tried again.
 */
export async function* streamChat(body, lastId, signal) {
  let accepted = Boolean(lastId);
  let failures = 0;
  let lostAt;
  for (;;) {
    try {
      const headers = { "content-type": "application/json", "x-tokenloom-resumable": "true" };
      if (lastId) headers["last-event-id"] = lastId;
      const response = await request("v1/chat/completions", { method: "POST", headers, body, signal });
      accepted = true;
      yield { worker: response.headers.get("x-tokenloom-worker") ?? "unknown" };
      for await (const event of eventsOf(response.body)) {
        [lastId, failures] = [event.id, 0];
        yield event;
      }
      return;
    } catch (error) {
      signal.throwIfAborted();
      if (!failures++) lostAt = performance.now();
      if (!accepted || !mayPass(error) || performance.now() - lostAt > PATIENCE_MS) throw error;
      yield { lost: error };
      await pause(Math.min(failures * PAUSE_MS, LONGEST_PAUSE_MS), signal);
    }
  }
}

async function* eventsOf(body) {
  let [data, id] = ["", ""];
  for await (const line of linesOf(body)) {
    if (line.startsWith("data: ")) data = line.slice("data: ".length);
    if (line.startsWith("id: ")) id = line.slice("id: ".length);
    if (line || !data) continue; // an event counts only once a blank line has ended it
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new GatewayError(chunk.error.message, chunk.error);
    // A gateway of an older release gives no ids, and would begin the answer again.
    if (!id) throw new Error("This gateway cannot resume streams, so it is older than the page. Reload the page.");
    yield { chunk, id };
    data = "";
  }
  throw new GatewayError("The connection to the gateway was lost before the answer ended.");
}

/** A broken connection just ends them. */
async function* linesOf(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}

function pause(ms, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, ms);
    signal.addEventListener("abort", resolve);
  });
}
