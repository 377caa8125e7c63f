// The models, each with its workers.

import { byId, instantiate, setChildren, setText } from "../common/dom.js";
import { counted, joined, whole } from "../common/format.js";
import { HISTORY_MS, Throughput } from "./throughput.js";
import { WorkerRow } from "./worker-row.js";

const rowById = new Map();
const cardByName = new Map();
let wasEmpty = true;

export function showMesh({ workers, models }) {
  const now = performance.now();
  updateRows(now, workers);
  const rows = [...rowById.values()].sort((a, b) => a.worker.address.localeCompare(b.worker.address));
  const names = [...new Set(rows.map(modelOf))].sort();
  for (const name of cardByName.keys()) {
    if (!names.includes(name)) cardByName.delete(name);
  }
  const cards = names.map((name) => {
    const model = models.find(({ id }) => id === name);
    return updateCard(now, name, model, rows.filter((row) => modelOf(row) === name));
  });
  setChildren(byId("models"), cards);
  // A model that has just loaded is unlisted for a moment, so one empty list says nothing.
  byId("no-workers").hidden = workers.length > 0 || !wasEmpty;
  wasEmpty = !workers.length;
  byId("mesh").classList.remove("stale");
}

export function markMeshStale() {
  byId("mesh").classList.add("stale");
}

export function clearMesh() {
  rowById.clear();
  cardByName.clear();
  byId("models").replaceChildren();
  byId("no-workers").hidden = true;
}

const modelOf = (row) => row.worker.models[0] ?? "";

function updateRows(now, workers) {
  for (const worker of workers) {
    if (!rowById.has(worker.id)) rowById.set(worker.id, new WorkerRow(worker));
    rowById.get(worker.id).update(now, worker);
  }
  // A worker that has gone stays for a while, so that its loss can be seen.
  const addresses = new Set(workers.map((worker) => worker.address));
  for (const [id, row] of rowById) {
    if (row.seenAt === now) continue;
    const isOver = now - row.seenAt > HISTORY_MS || addresses.has(row.worker.address);
    if (isOver || row.isStandIn) rowById.delete(id);
    else row.markGone(now);
  }
}

function updateCard(now, name, model, rows) {
  if (!cardByName.has(name)) {
    const view = instantiate("model-card");
    cardByName.set(name, { view, throughput: new Throughput(view) });
  }
  const { view, throughput } = cardByName.get(name);
  const ready = rows.filter((row) => row.worker.state === "ready").length;
  const context = model?.max_model_len && `${whole(model.max_model_len)}-token context`;
  setText(view.name, name);
  setText(view.facts, joined(`${counted(ready, "worker")} ready`, context));
  view.root.classList.toggle("unloaded", rows.every((row) => row.isStandIn));
  throughput.add(now, rows.reduce((sum, row) => sum + row.rate, 0));
  setChildren(view.workers, rows.map((row) => row.root));
  return view.root;
}
