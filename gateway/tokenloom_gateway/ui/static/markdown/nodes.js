// Turns Markdown into DOM nodes by way of the parser's tokens. The parser's HTML is never made.

import { element, instantiate, setText } from "../common/dom.js";
import MarkdownIt from "../vendor/markdown-it/markdown-it.esm.min.mjs";
import { highlight } from "./highlight.js";

const SAFE_LINK = /^(https?:\/\/|mailto:)/i;
const HEADING_SHIFT = 2; // the page has the first two levels
const DEEPEST = 100; // the parser limits only blocks, and thousands of nested emphases hang the tab

// HTML stays text. So does a link's definition, which would change blocks that are already shown.
const parser = new MarkdownIt({ html: false, linkify: true, breaks: true }).disable("reference");
parser.validateLink = (url) => SAFE_LINK.test(url);

export const parse = (source) => parser.parse(source, {});

/** `write(text, kind)` makes the nodes for each piece of text, in the order of the source. */
export function toNodes(tokens, write) {
  const open = [new DocumentFragment()];
  for (const token of tokens) {
    if (token.hidden) continue; // the paragraphs of a tight list
    if (token.nesting > 0) open.push(open.length > DEEPEST ? open.at(-1) : openElement(token, open.at(-1)));
    else if (token.nesting < 0) open.pop();
    else open.at(-1).append(leaf(token, write));
  }
  return open[0];
}

function openElement(token, parent) {
  if (token.type === "link_open") return parent.appendChild(link(token.attrGet("href")));
  if (token.type === "heading_open") {
    const level = Math.min(6, Number(token.tag.slice(1)) + HEADING_SHIFT);
    return parent.appendChild(Object.assign(element(`h${level}`), { dir: "auto" }));
  }
  if (token.type === "table_open") parent = parent.appendChild(instantiate("table-frame").root);
  const node = parent.appendChild(element(token.tag));
  const [start, style] = [token.attrGet("start"), token.attrGet("style")];
  if (start !== null) node.start = start;
  if (style) node.dataset.align = style.replace("text-align:", "");
  if (token.block && token.level === 0) node.dir = "auto";
  return node;
}

function leaf(token, write) {
  switch (token.type) {
    case "inline":
      return toNodes(token.children, write);
    case "softbreak":
    case "hardbreak":
    case "hr":
      return element(token.tag);
    case "code_inline":
      return holding(element("code"), write(token.content));
    case "fence":
    case "code_block":
      return codeBlock(token, write);
    case "image": { // a link, since loading it would send whatever the URL holds to its host
      const url = token.attrGet("src");
      return holding(Object.assign(link(url), { className: "image-link" }), write(token.content || url));
    }
    default:
      return write(token.content);
  }
}

function link(href) {
  const node = element("a");
  if (SAFE_LINK.test(href)) Object.assign(node, { href, title: href, target: "_blank", rel: "noreferrer" });
  return node;
}

function codeBlock({ info, content }, write) {
  const view = instantiate("code-block");
  const [language] = info.trim().split(/\s/);
  setText(view.language, language);
  for (const [text, kind] of highlight(content.replace(/\n$/, ""), language)) view.code.append(write(text, kind));
  return view.root;
}

function holding(parent, child) {
  parent.append(child);
  return parent;
}
