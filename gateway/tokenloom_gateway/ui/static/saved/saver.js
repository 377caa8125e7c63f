// Saves the chat that this tab shows, and remembers which chat that is.

import { recall, remember } from "../common/storage.js";
import { saveChat } from "./database.js";

const STREAMING_MS = 1000;

export const tabsChatId = () => recall("chat");

export class Saver {
  #chat;
  #timer;
  #writing = false;
  #changed = false;
  #isShown = true;

  constructor(chat) {
    this.#chat = chat;
    remember("chat", chat.id);
  }

  /** Changes that come during a write are saved together after it. */
  async save() {
    this.#timer = clearTimeout(this.#timer);
    this.#changed = true;
    if (this.#writing) return;
    this.#writing = true;
    while (this.#changed) {
      this.#changed = false;
      await saveChat(this.#chat);
      if (this.#isShown) remember("chat", this.#chat.id);
    }
    this.#writing = false;
  }

  /** For an answer's tokens. Those that a reload loses are sent again. */
  saveSoon() {
    this.#timer ??= setTimeout(() => this.save(), STREAMING_MS);
  }

  /** Writes nothing after a write that has begun, so that a deleted chat stays deleted. */
  close({ discard }) {
    this.#isShown = false;
    if (discard) this.#changed = false;
    if (this.#timer && !discard) this.save();
    clearTimeout(this.#timer);
  }
}
