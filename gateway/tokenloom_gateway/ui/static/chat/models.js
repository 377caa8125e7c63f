// The menu of models that can chat.

import { byId } from "../common/dom.js";

const menu = byId("model");

let listed = [];
let chosen = "";

// A model that has never been loaded lists no capabilities.
const can = ({ capabilities }, what) => !capabilities?.length || capabilities.includes(what);

export const currentModel = () => menu.value;
export const isOffered = (name) => listed.some((model) => model.id === name && can(model, "chat"));
export const seesImages = () => Boolean(listed.find(({ id }) => id === menu.value)?.capabilities?.includes("images"));
export const onModelChosen = (listener) => menu.addEventListener("change", () => listener(menu.value));

/** A chosen model stays while it has no worker, or the chat would silently go on with another. */
export function chooseModel(name) {
  chosen = name;
  offerModels(listed);
}

export function offerModels(models) {
  listed = models;
  const firstByRoot = new Map(models.toReversed().map((model) => [model.root, model])); // the others are aliases
  const offered = models.filter((model) => can(model, "chat") && (firstByRoot.get(model.root) === model || model.id === chosen));
  const options = offered.map(({ id }) => new Option(id, id));
  if (chosen && !isOffered(chosen)) options.push(new Option(`${chosen} (not available)`, chosen));
  if (!options.length) options.push(new Option("No chat model", ""));
  const labels = (list) => JSON.stringify([...list].map((option) => option.text));
  if (labels(options) !== labels(menu.options)) menu.replaceChildren(...options); // which closes an open menu
  const value = chosen || options[0].value;
  if (menu.value !== value) menu.value = value;
  menu.disabled = !value;
  byId("attach").hidden = !seesImages();
}
