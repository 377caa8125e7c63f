// The system prompt and the sampling parameters. A chat keeps them as they were typed.

import { byId, element, setText } from "../common/dom.js";

const panel = byId("settings");
const toggle = byId("toggle-settings");
const fields = [...panel.querySelectorAll("[name]")];
const NUMBER = /^-?(\d+[.,]?\d*|[.,]\d+)(e-?\d+)?$/i; // a phone's keypad may have only a comma
const WHOLE_NUMBER = /^-?\d+$/;

for (const field of fields) {
  const note = Object.assign(element("small", "field-problem"), { id: `${field.name}-problem` });
  field.after(note);
  field.setAttribute("aria-describedby", note.id);
}
toggle.addEventListener("click", () => showPanel(panel.hidden));

export function onSettingsChange(listener) {
  panel.addEventListener("input", ({ target }) => {
    showProblem(target, problemWith(target));
    listener(Object.fromEntries(fields.map(({ name, value }) => [name, value])));
  });
}

export function showSettings(settings) {
  for (const field of fields) {
    field.value = settings[field.name] ?? "";
    showProblem(field, problemWith(field));
  }
}

/** Leaves an empty field out, so that the checkpoint's default applies. Points a bad one out, and gives null. */
export function readSettings() {
  const bad = fields.find(problemWith);
  if (bad) {
    pointOut(bad.name, problemWith(bad));
    return null;
  }
  return Object.fromEntries(fields.filter(({ value }) => value.trim()).map((field) => [field.name, valueOf(field)]));
}

/** Returns whether there is such a field. */
export function pointOut(name, problem) {
  const field = fields.find((field) => field.name === name);
  if (!field) return false;
  showProblem(field, problem);
  showPanel(true);
  field.focus();
  return true;
}

function valueOf({ name, value }) {
  if (name === "system") return value;
  return name === "seed" ? BigInt(value).toString() : Number(value.replace(",", "."));
}

function problemWith({ name, value, dataset: { min, max, whole } }) {
  const text = value.trim();
  if (name === "system" || !text) return "";
  const isWhole = whole !== undefined;
  const parse = (digits) => (isWhole ? BigInt(digits) : Number(digits.replace(",", ".")));
  if ((isWhole ? WHOLE_NUMBER : NUMBER).test(text) && parse(text) >= parse(min) && parse(text) <= parse(max)) return "";
  return `Must be a ${isWhole ? "whole " : ""}number from ${min} to ${max}`;
}

function showProblem(field, problem) {
  setText(byId(`${field.name}-problem`), problem);
  field.setAttribute("aria-invalid", Boolean(problem));
}

function showPanel(wanted) {
  panel.hidden = !wanted;
  toggle.setAttribute("aria-expanded", wanted);
}
