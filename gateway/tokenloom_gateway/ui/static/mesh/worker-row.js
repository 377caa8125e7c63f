// One worker's state, load and cache use.

import { paint } from "../common/colours.js";
import { instantiate, setText } from "../common/dom.js";
import { compact, joined } from "../common/format.js";
import { RateMeter, Throughput } from "./throughput.js";

const TONES = { ready: "good", draining: "warning", unhealthy: "bad", gone: "bad", loading: "warning", failed: "bad" };
const STAND_IN_STATES = ["idle", "loading", "failed"];
const GONE = { state: "gone", running: 0, waiting: 0, paused: 0, cache_tokens_used: 0 };

export class WorkerRow {
  #view = instantiate("worker-row");
  #meter = new RateMeter();
  #throughput = new Throughput(this.#view);
  root = this.#view.root;

  constructor({ address, state }) {
    this.isStandIn = STAND_IN_STATES.includes(state); // it holds the place of a model that is not loaded
    this.root.classList.toggle("stand-in", this.isStandIn);
    if (!this.isStandIn) paint(this.root, address);
    setText(this.#view.address, this.isStandIn ? "Not loaded" : address);
  }

  update(now, worker) {
    this.seenAt = now;
    this.#show(now, worker, this.#meter.rateAt(now, worker.generated_tokens));
  }

  markGone(now) {
    this.#show(now, { ...this.worker, ...GONE }, 0);
  }

  #show(now, worker, rate) {
    const view = this.#view;
    Object.assign(this, { worker, rate });
    this.#throughput.add(now, rate);
    this.root.dataset.state = worker.state;
    setText(view.state, worker.state);
    view.state.dataset.tone = TONES[worker.state] ?? "";

    const { running, waiting, paused, max_running: places } = worker;
    view.loadBar.value = running / (places || 1);
    setText(view.load, joined(
      `${running} of ${places} running`, waiting && `${waiting} waiting`, paused && `${paused} paused`,
    ));

    const { cache_tokens_used: used, cache_tokens: size } = worker;
    view.cacheBar.value = used / (size || 1);
    setText(view.cache, size ? `${compact(used)} of ${compact(size)} tokens` : "not reported");
  }
}
