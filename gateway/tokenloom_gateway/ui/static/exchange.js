// A question and its answer, in parts by the worker that wrote them.

import { paint } from "./colours.js";
import { element, instantiate, setText } from "./dom.js";
import { counted, joined, whole } from "./format.js";

export class Exchange {
  #view = instantiate("exchange");
  #sentAt = performance.now();
  #firstTokenAt;
  #writers = [];
  #usage;
  #finishReason;
  root = this.#view.root;
  text = "";

  constructor(question) {
    setText(this.#view.question, question);
  }

  /** `worker` writes what follows the first `position` tokens. */
  passTo(worker, position) {
    this.#closeWriter(position);
    const entry = paint(element("li", "writer"), worker);
    const range = element("span", "range");
    entry.append(element("span", "worker-name", worker), " ", range);
    this.#view.writers.append(entry);
    this.#writers.push({ worker, position, range, parts: {} });
    setText(range, `from token ${whole(position + 1)}`);
    setText(this.#view.outcome, "");
  }

  take(chunk) {
    const { tokenloom_move: move, usage, choices: [choice] } = chunk;
    if (move) this.passTo(move.worker_address, move.position);
    this.#usage ??= usage;
    this.#finishReason ??= choice?.finish_reason;
    const { reasoning_content: reasoning, content } = choice?.delta ?? {};
    if (reasoning) {
      this.#view.thinking.hidden = false;
      this.#write("reasoning", reasoning);
    }
    if (content) {
      this.text += content;
      this.#write("answer", content);
    }
  }

  /** Explains a silence. The stream itself says nothing until a replica has resumed it. */
  noteWorkers(workers) {
    const writer = this.#writers.at(-1)?.worker;
    const lost = writer && !workers.some(({ address }) => address === writer);
    setText(this.#view.outcome, lost ? `${writer} is gone. Waiting for a replica…` : "");
  }

  finish() {
    const tokens = this.#usage?.completion_tokens; // an upstream server may tell none
    const wait = this.#firstTokenAt - this.#sentAt;
    const seconds = (performance.now() - this.#firstTokenAt) / 1000;
    if (this.#usage) this.#closeWriter(tokens);
    this.#end(joined(
      this.#usage && counted(tokens, "token"),
      tokens > 1 && seconds > 0 && `${whole((tokens - 1) / seconds)} tokens/s`,
      wait >= 0 && `first after ${whole(wait)} ms`,
      this.#finishReason === "length" && "reached the token limit",
    ));
  }

  stop() {
    this.#end("Stopped");
  }

  fail(error, retry) {
    this.#end("");
    setText(this.#view.cause, error.message);
    this.#view.failure.hidden = false;
    this.#view.retry.addEventListener("click", retry);
  }

  #write(slot, text) {
    this.#firstTokenAt ??= performance.now();
    const { worker, parts } = this.#writers.at(-1);
    if (!parts[slot]) {
      const part = paint(element("span", "part"), worker);
      part.dataset.worker = part.title = worker;
      part.classList.toggle("resumed", this.#writers.length > 1 && !parts.reasoning);
      this.#view[slot].append(part);
      parts[slot] = part.appendChild(new Text());
    }
    parts[slot].appendData(text);
  }

  #closeWriter(end) {
    const writer = this.#writers.at(-1);
    if (!writer) return;
    const range = `tokens ${whole(writer.position + 1)}–${whole(end)}`;
    setText(writer.range, end > writer.position ? range : "no tokens");
  }

  #end(outcome) {
    setText(this.#view.outcome, outcome);
    this.root.setAttribute("aria-busy", false);
  }
}
