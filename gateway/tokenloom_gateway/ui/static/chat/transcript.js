// Shows a chat's exchanges, and marks those that the model is not sent.

import { byId, setText } from "../common/dom.js";
import { ExchangeView } from "./exchange.js";
import { followEnd } from "./follow.js";

const list = byId("exchanges");
const boundary = byId("boundary");

export const showEnd = followEnd(byId("transcript"));

export class Transcript {
  #actions;
  #views = new Map();
  #frame;
  note = ""; // explains a silence of the last answer

  constructor(actions) {
    this.#actions = actions;
  }

  /** Leaves the exchanges that stay untouched, with any selection in them. */
  show({ exchanges, firstSent, settings }) {
    for (const [exchange, view] of this.#views) {
      if (exchanges.includes(exchange)) continue;
      view.root.remove();
      this.#views.delete(exchange);
    }
    exchanges.forEach((exchange, index) => {
      if (!this.#views.has(exchange)) {
        this.#views.set(exchange, new ExchangeView(exchange, this.#actions));
        list.append(this.viewOf(exchange).root);
      }
      const view = this.viewOf(exchange);
      view.root.classList.toggle("left-out", index < firstSent);
      if (index === firstSent && boundary.nextSibling !== view.root) view.root.before(boundary);
      view.update(this.note);
    });
    boundary.hidden = !firstSent;
    if (firstSent >= exchanges.length) list.append(boundary);
    byId("welcome").hidden = exchanges.length > 0;
    this.showSystemPrompt(settings);
  }

  showSystemPrompt({ system = "" }) {
    byId("system-shown").hidden = !system.trim();
    setText(byId("system-text"), system);
  }

  /** Once a frame, since many tokens may come in one. */
  refresh(exchange) {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.viewOf(exchange)?.update(this.note));
  }

  viewOf(exchange) {
    return this.#views.get(exchange);
  }
}
