// The progress of each model that is loading, above the message box.

import { byId, instantiate, setChildren, setText } from "../common/dom.js";

let viewByName = new Map();

export function showLoading(workers) {
  const views = workers.filter(({ state }) => state === "loading").map(({ models: [name], progress }) => {
    const view = viewByName.get(name) ?? instantiate("loading-model");
    setText(view.name, `Loading ${name}`);
    setText(view.progress, progress || "preparing");
    const percent = progress?.match(/: (\d+)%/)?.[1];
    if (percent) view.bar.value = percent;
    else view.bar.removeAttribute("value");
    return [name, view];
  });
  viewByName = new Map(views);
  setChildren(byId("loading"), [...viewByName.values()].map((view) => view.root));
}
