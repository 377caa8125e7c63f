// Shows Markdown that is still being written, and parses each character a bounded number of times.

import { parse, toNodes } from "./nodes.js";
import { Parts } from "./parts.js";
import { patchChildren } from "./patch.js";

// Only the last block can change, so only that block is parsed again. Once it is long, it is parsed
// only when it has grown by a share of its length, and new text is added unformatted until then.
const LONG_BLOCK = 4000;
const GROWTH = 1.04;

export class GrowingMarkdown {
  #root;
  #lastSettled = null; // the node of the last block that cannot change
  #settled = 0; // how much of the source lies in such blocks
  #parsed = 0;
  #shown = 0;

  constructor(root) {
    this.#root = root;
  }

  /** `source` must begin with what was shown before. `writers` are as `Parts` takes them. */
  show(source, writers, isWhole) {
    if (source.length === (isWhole ? this.#parsed : this.#shown)) return;
    const length = source.length - this.#settled;
    const due = isWhole || length < LONG_BLOCK || length >= GROWTH * (this.#parsed - this.#settled);
    const end = !due && lastText(this.#root);
    if (end) end.appendData(source.slice(this.#shown));
    else this.#parse(source, writers);
    this.#shown = source.length;
  }

  #parse(source, writers) {
    const tail = source.slice(this.#settled);
    const tokens = parse(tail);
    const parts = new Parts(tail, this.#settled, writers);
    patchChildren(this.#root, toNodes(tokens, (text, kind) => parts.write(text, kind)), this.#lastSettled);
    this.#parsed = source.length;

    // A block's first line decides whether it continues the block before, so that line must be whole.
    const lineStarts = [0, ...[...tail.matchAll(/\r\n?|\n/g)].map((end) => end.index + end[0].length)];
    const firstLines = tokens.filter((token) => token.level === 0 && token.map).map((token) => token.map[0]);
    const begun = firstLines.filter((line) => line + 1 < lineStarts.length);
    // A table is known only by its second line. Until that is whole, its head may still be a paragraph's.
    if (begun.at(-1) + 2 >= lineStarts.length && tokens.some(({ type }) => type === "table_open")) begun.pop();
    if (begun.length < 2) return;
    this.#settled += lineStarts[begun.at(-1)];
    for (let count = 1; count < begun.length; count++) {
      this.#lastSettled = this.#lastSettled?.nextSibling ?? this.#root.firstChild;
    }
  }
}

function lastText(root) {
  let node = root;
  while (node.lastChild) node = node.lastChild;
  return node instanceof Text ? node : null;
}
