// Marks each piece of an answer's text with the worker that wrote it.

import { paint } from "../common/colours.js";
import { element } from "../common/dom.js";

// How far past the last piece the next is looked for. Only syntax, such as a link's URL, lies between.
const LONGEST_SYNTAX = 500;

export class Parts {
  #source;
  #offset;
  #writers;
  #cursor = 0;

  /** `source` is the text from `offset` on. A writer is { worker, start }, with `start` in the whole text. */
  constructor(source, offset, writers) {
    this.#source = source;
    this.#offset = offset;
    this.#writers = writers;
  }

  /** Pieces must come in the order of the source. Tokens hold no offsets, so each is searched for. */
  write(text, kind) {
    const nodes = new DocumentFragment();
    for (const line of text.match(/[^\n]*\n|[^\n]+/g) ?? []) {
      const near = this.#source.slice(this.#cursor, this.#cursor + LONGEST_SYNTAX + line.length);
      this.#cursor += Math.max(0, near.indexOf(line)); // text with an escape or an entity is not found
      const start = this.#offset + this.#cursor;
      this.#cursor += line.length;
      this.#writers.forEach(({ worker, start: from }, index) => {
        const to = this.#writers[index + 1]?.start ?? Infinity;
        const piece = line.slice(Math.max(0, from - start), Math.max(0, to - start));
        if (piece) nodes.append(part(piece, kind, worker));
      });
    }
    return nodes;
  }
}

function part(text, kind, worker) {
  const node = paint(element("span", "part", text), worker);
  node.dataset.worker = worker;
  if (kind) node.dataset.kind = kind;
  return node;
}
