// The chat that is on screen: asking, stopping, editing and retrying.

import { byId, setText } from "../common/dom.js";
import { Saver } from "../saved/saver.js";
import { hasText, newAnswer, write } from "./answer.js";
import { draft, focusComposer, showBusy, showDraft, showRefusal } from "./composer.js";
import { isEmpty, noQuestion, requestBody } from "./conversation.js";
import { chooseModel, currentModel, seesImages } from "./models.js";
import { pointOut, readSettings, showSettings } from "./settings.js";
import { showEnd, Transcript } from "./transcript.js";

const TOO_LONG = ["context_length_exceeded", "request_too_large"];

export class Session {
  #saver;
  #aborter = null; // while an answer is being written
  #closed = false;
  #transcript = new Transcript({
    onEdit: (exchange, text) => this.#edit(exchange, text),
    onRetry: (exchange) => this.#retry(exchange),
    onContinue: () => this.resume(),
  });

  constructor(chat) {
    this.chat = chat;
    this.#saver = new Saver(chat);
    const last = chat.exchanges.at(-1)?.answer;
    if (last?.state === "writing") Object.assign(last, { state: "stopped", trouble: "" });
    chooseModel(chat.model);
    showSettings(chat.settings);
    showDraft(chat.draft);
    this.#transcript.show(chat);
    showEnd();
  }

  /** Takes the chat off the screen. With `discard`, nothing more of it is saved. */
  close({ discard = false } = {}) {
    this.#closed = true;
    this.stop();
    this.#saver.close({ discard });
    this.#transcript.show({ exchanges: [], firstSent: 0, settings: {} });
    chooseModel("");
    showSettings({});
    showDraft(noQuestion());
    showRefusal("");
    showBusy(false);
    announce("");
  }

  /** For the draft, the model and the settings. */
  change(fields) {
    Object.assign(this.chat, fields);
    if (fields.model) chooseModel(fields.model);
    this.#transcript.showSystemPrompt(this.chat.settings);
    this.#saver.save();
  }

  sendFrom(firstSent) {
    this.chat.firstSent = firstSent;
    this.chat.exchanges.at(-1).answer.lastId = ""; // only the same request can continue it
    this.#commit();
  }

  stop() {
    this.#aborter?.abort();
  }

  /** Explains a silence. The stream itself says nothing until a replica has resumed it. */
  noteWorkers(workers) {
    const exchange = this.chat.exchanges.at(-1);
    const writer = this.#aborter && exchange.answer.writers.at(-1)?.worker;
    const lost = writer && !workers.some(({ address }) => address === writer);
    this.#transcript.note = lost ? `${writer} is gone. Waiting for a replica…` : "";
    if (writer) this.#transcript.refresh(exchange);
  }

  send() {
    const question = draft();
    this.#ask(this.chat.exchanges.length, question, {
      onSent: () => this.#setDraft(noQuestion()),
      onReturned: () => {
        const { text, images } = draft(); // typed meanwhile
        this.#setDraft({ text: [question.text, text].filter(Boolean).join("\n\n"), images: [...question.images, ...images] });
      },
      again: () => this.send(),
    });
  }

  /** Goes on with the last answer, from its last event. */
  async resume() {
    if (this.#aborter) return;
    const { question, answer } = this.chat.exchanges.at(-1);
    // With no event yet, it is simply asked for again.
    Object.assign(answer, { state: "writing", trouble: "" }, !answer.lastId && newAnswer(answer.request));
    focusComposer();
    const error = await this.#write();
    if (this.#closed || hasText(answer) || answer.state === "done" || !isEmpty(draft())) return;
    this.chat.exchanges.pop();
    this.#setDraft(question);
    this.#commit();
    showRefusal(error?.message ?? "");
  }

  #retry(exchange) {
    this.#ask(this.chat.exchanges.indexOf(exchange), exchange.question, { again: () => this.#retry(exchange) });
  }

  #edit(exchange, text) {
    this.#ask(this.chat.exchanges.indexOf(exchange), { ...exchange.question, text }, {
      onReturned: () => this.#transcript.viewOf(exchange).edit(text),
      again: () => this.#edit(exchange, text),
    });
  }

  /** The question replaces the exchanges from `index` on. If it gets no answer, they come back. */
  async #ask(index, question, { onSent, onReturned, again }) {
    if (this.#aborter || isEmpty(question)) return;
    const model = currentModel();
    if (!model) return showRefusal("No chat model is ready yet.");
    const settings = readSettings();
    if (!settings) return;

    const { chat } = this;
    const { exchanges, firstSent } = chat;
    const answer = newAnswer({ model, ...settings });
    chat.exchanges = [...exchanges.slice(0, index), { question, answer }];
    chat.firstSent = Math.min(firstSent, index);
    chooseModel((chat.model = model));
    onSent?.();
    if (!onSent) focusComposer(); // the button that had the focus is going
    const error = await this.#write();
    if (this.#closed || hasText(answer) || answer.state === "done") return;

    Object.assign(chat, { exchanges, firstSent });
    this.#commit();
    onReturned?.();
    if (error && !pointOut(error.param, error.message)) showRefusal(error.message, this.#remedy(error, index, again));
  }

  /** Offers to leave out the exchanges before `index` that are in the way. */
  #remedy(error, index, again) {
    const { exchanges, firstSent } = this.chat;
    const offer = (label, first) => {
      const run = () => {
        this.sendFrom(first);
        focusComposer();
        again();
      };
      return first > firstSent ? { label, run } : null;
    };
    if (TOO_LONG.includes(error.code) || error.status === 413) {
      return offer("Leave out older messages and send", Math.ceil((firstSent + index) / 2));
    }
    if (error.code !== "unsupported_parameter" || seesImages()) return null;
    const lastWithImages = exchanges.slice(0, index).findLastIndex(({ question }) => question.images.length);
    return offer("Leave out messages up to the last image and send", lastWithImages + 1);
  }

  async #write() {
    const exchange = this.chat.exchanges.at(-1);
    const aborter = (this.#aborter = new AbortController());
    showRefusal("");
    showBusy(true);
    announce("Answering");
    this.#transcript.note = "";
    this.#commit();
    showEnd();
    const error = await write(exchange.answer, requestBody(this.chat), aborter.signal, () => {
      this.#transcript.refresh(exchange);
      this.#saver.saveSoon();
    });
    aborter.abort(); // closes the connection, whatever ended the answer
    this.#aborter = null;
    if (this.#closed) return;
    showBusy(false);
    this.#commit();
    const { state } = exchange.answer;
    announce(state === "done" ? this.#transcript.viewOf(exchange).root.querySelector(".answer").innerText : `Answer ${state}`);
    return error;
  }

  #setDraft(question) {
    showDraft(question);
    this.change({ draft: question });
  }

  #commit() {
    this.#transcript.show(this.chat);
    this.#saver.save();
  }
}

/** A screen reader is given an answer once, when it is whole, and not each token. */
const announce = (text) => setText(byId("announcement"), text);
