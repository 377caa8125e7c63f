// Shows a question and its answer.

import { copy } from "../common/clipboard.js";
import { paint } from "../common/colours.js";
import { element, instantiate, setText } from "../common/dom.js";
import { counted, joined, whole } from "../common/format.js";
import { GrowingMarkdown } from "../markdown/growing.js";
import { hasText } from "./answer.js";
import { isForIme, submitOnEnter } from "./composer.js";
import { thumbnail } from "./images.js";

export class ExchangeView {
  #view = instantiate("exchange");
  #content = new GrowingMarkdown(this.#view.content);
  #reasoning = new GrowingMarkdown(this.#view.reasoning);
  #exchange;
  #wasThinking = false;
  root = this.#view.root;

  /** `actions` has onEdit, onRetry and onContinue, which are given the exchange. */
  constructor(exchange, actions) {
    const view = this.#view;
    const { question, answer } = (this.#exchange = exchange);
    setText(view.question, question.text);
    view.images.append(...question.images.map(thumbnail));
    view.retry.addEventListener("click", ({ detail }) => detail > 1 || actions.onRetry(exchange));
    view.resume.addEventListener("click", () => actions.onContinue(exchange));
    view.copy.addEventListener("click", () => copy(answer.content, view.copy));
    this.root.addEventListener("click", ({ target }) => {
      if (target.matches(".copy-code")) copy(target.closest(".code-block").querySelector("code").textContent, target);
    });

    view.edit.addEventListener("click", () => this.edit(question.text));
    view.cancel.addEventListener("click", () => this.#closeEditor());
    view.editor.addEventListener("keydown", (event) => event.key === "Escape" && !isForIme(event) && this.#closeEditor());
    view.editor.addEventListener("submit", (event) => {
      event.preventDefault();
      actions.onEdit(exchange, view.edited.value);
    });
    submitOnEnter(view.edited);
  }

  edit(text) {
    this.root.classList.add("editing");
    this.#view.edited.value = text;
    this.#view.edited.focus();
  }

  /** `note` explains a silence of the answer that is being written. */
  update(note = "") {
    const view = this.#view;
    const { answer } = this.#exchange;
    const isWriting = answer.state === "writing";
    const writersOf = (slot) => answer.writers.map((writer) => ({ worker: writer.worker, start: writer[slot] }));
    const isThinking = isWriting && !answer.content;
    this.#reasoning.show(answer.reasoning, writersOf("reasoning"), !isThinking);
    this.#content.show(answer.content, writersOf("content"), !isWriting);
    view.thinking.hidden = !answer.reasoning;
    // It is open while it is all that there is to read, and otherwise as the reader leaves it.
    if (this.#wasThinking !== !answer.content) view.thinking.open = this.#wasThinking = !answer.content;

    this.root.setAttribute("aria-busy", isWriting);
    this.root.classList.toggle("moved", answer.writers.length > 1);
    this.#showWriters(answer);
    setText(view.outcome, isWriting ? answer.trouble || note : outcomeOf(answer));
    view.failure.hidden = answer.state !== "failed";
    setText(view.failure, view.failure.hidden ? "" : answer.trouble);
    view.resume.hidden = !answer.lastId;
    view.copy.hidden = !answer.content;
  }

  #showWriters({ writers, tokens }) {
    const list = this.#view.writers;
    for (const { worker } of writers.slice(list.children.length)) {
      list.appendChild(paint(element("li", "writer"), worker)).append(element("span", "worker-name", worker), " ", element("span"));
    }
    writers.forEach(({ position }, index) => {
      const end = index + 1 < writers.length ? writers[index + 1].position : tokens;
      setText(list.children[index].lastChild, writers.length > 1 ? rangeOf(position, end) : "");
    });
  }

  #closeEditor() {
    this.root.classList.remove("editing");
    this.#view.edit.focus();
  }
}

function rangeOf(start, end) {
  if (start === null) return "after reconnecting";
  if (end === null || end === undefined) return `from token ${whole(start + 1)}`;
  return end > start ? `tokens ${whole(start + 1)}–${whole(end)}` : "no tokens";
}

function outcomeOf(answer) {
  const { state, tokens, timing, finishReason } = answer;
  if (state !== "done") return state === "stopped" ? "Stopped" : "";
  return joined(
    !hasText(answer) && "The answer is empty",
    tokens !== undefined && counted(tokens, "token"),
    tokens > 1 && timing?.writeMs && `${whole((1000 * (tokens - 1)) / timing.writeMs)} tokens/s`,
    timing && `first after ${whole(timing.waitMs)} ms`,
    finishReason === "length" && "reached the token limit",
  );
}
