// An answer as plain data, and how a stream's events change it.

import { mayPass, streamChat } from "../gateway/stream.js";

/** `request` holds the model and the settings that it is asked with. */
export const newAnswer = (request) => ({
  request,
  state: "writing", // then "done", "stopped" or "failed"
  content: "",
  reasoning: "",
  writers: [], // { worker, position, content, reasoning }: the tokens and the characters before its part
  lastId: "", // of the last event, until nothing can follow it
  trouble: "", // why it is held up, or has failed
});

export const hasText = (answer) => Boolean(answer.content || answer.reasoning);

/** Reads the rest of the answer, calling `onChange` after each event. Returns the error that ended it. */
export async function write(answer, body, signal, onChange) {
  const isTimed = !answer.lastId;
  const sentAt = performance.now();
  let firstTokenAt;
  try {
    for await (const { worker, chunk, id, lost } of streamChat(await body, answer.lastId, signal)) {
      signal.throwIfAborted();
      answer.trouble = lost ? `Reconnecting… ${lost.message}` : "";
      if (worker) connect(answer, worker);
      if (chunk) take(answer, chunk, id);
      if (hasText(answer)) firstTokenAt ??= performance.now();
      onChange();
    }
    if (isTimed && firstTokenAt) answer.timing = { waitMs: firstTokenAt - sentAt, writeMs: performance.now() - firstTokenAt };
    Object.assign(answer, { state: "done", lastId: "" });
  } catch (error) {
    if (signal.aborted) {
      Object.assign(answer, { state: "stopped", trouble: "" });
      return null;
    }
    Object.assign(answer, { state: "failed", trouble: error.message });
    if (!mayPass(error) && !["cancelled", "invalid_api_key"].includes(error.code)) answer.lastId = "";
    return error;
  }
}

function connect(answer, worker) {
  if (!answer.writers.length) passTo(answer, worker, 0);
  else if (worker !== answer.writers.at(-1).worker) passTo(answer, worker, null); // nobody tells at which token
}

function take(answer, { tokenloom_move: move, usage, choices: [choice] }, id) {
  if (move && move.worker_address !== answer.writers.at(-1).worker) passTo(answer, move.worker_address, move.position);
  answer.tokens ??= usage?.completion_tokens; // an upstream server may tell none
  answer.finishReason ??= choice?.finish_reason;
  answer.reasoning += choice?.delta.reasoning_content ?? "";
  answer.content += choice?.delta.content ?? "";
  answer.lastId = id;
}

function passTo(answer, worker, position) {
  answer.writers.push({ worker, position, content: answer.content.length, reasoning: answer.reasoning.length });
}
