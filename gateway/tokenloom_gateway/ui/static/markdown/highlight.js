// Splits code into pieces, each with the kind of token that it is.

import asm from "../vendor/speed-highlight/languages/asm.js";
import bash from "../vendor/speed-highlight/languages/bash.js";
import c from "../vendor/speed-highlight/languages/c.js";
import css from "../vendor/speed-highlight/languages/css.js";
import diff from "../vendor/speed-highlight/languages/diff.js";
import docker from "../vendor/speed-highlight/languages/docker.js";
import go from "../vendor/speed-highlight/languages/go.js";
import ini from "../vendor/speed-highlight/languages/ini.js";
import java from "../vendor/speed-highlight/languages/java.js";
import js from "../vendor/speed-highlight/languages/js.js";
import jsdoc from "../vendor/speed-highlight/languages/jsdoc.js";
import json from "../vendor/speed-highlight/languages/json.js";
import py from "../vendor/speed-highlight/languages/py.js";
import regex from "../vendor/speed-highlight/languages/regex.js";
import rs from "../vendor/speed-highlight/languages/rs.js";
import sql from "../vendor/speed-highlight/languages/sql.js";
import todo from "../vendor/speed-highlight/languages/todo.js";
import toml from "../vendor/speed-highlight/languages/toml.js";
import ts from "../vendor/speed-highlight/languages/ts.js";
import yaml from "../vendor/speed-highlight/languages/yaml.js";
import { tokenizeWith } from "../vendor/speed-highlight/tokenize.js";
import html from "./html.js";

// By the names that models write after a fence, and those by which grammars refer to each other.
const languages = {
  __proto__: null,
  asm, bash, c, css, diff, docker, go, html, ini, java, js, jsdoc, json, py, regex, rs, sql, todo, toml, ts, yaml,
  sh: bash, shell: bash, zsh: bash, console: bash,
  cpp: c, "c++": c, cuda: c, h: c,
  csharp: java, cs: java, "c#": java, kotlin: java,
  javascript: js, jsx: js, mjs: js, typescript: ts, tsx: ts,
  xml: html, svg: html, jsonc: json, yml: yaml, patch: diff,
  dockerfile: docker, golang: go, python: py, python3: py, rust: rs,
};
// The grammars are regular expressions, some of which take quadratic time in a line or in a block.
const LONGEST_LINE = 2000;
const HIGHLIGHTED_CHARACTERS = 20_000; // the rest of a block is plain

/** Returns [text, kind] pairs. Plain text has no kind. */
export function highlight(code, language) {
  const grammar = languages[language.toLowerCase()];
  const head = code.length > HIGHLIGHTED_CHARACTERS ? code.slice(0, code.lastIndexOf("\n", HIGHLIGHTED_CHARACTERS) + 1) : code;
  if (!grammar || head.split("\n").some((line) => line.length > LONGEST_LINE)) return [[code]];
  const pieces = [];
  tokenizeWith(head, grammar, (text, kind) => text && pieces.push([text, kind]), { languages });
  return [...pieces, [code.slice(head.length)]];
}
