// Tokens per second over the last minute, and its sparkline.

import { setText } from "../common/dom.js";
import { whole } from "../common/format.js";

export const HISTORY_MS = 60_000;
// Workers report about as often as the page asks, so the rate over one poll would jump about.
const AVERAGE_MS = 3500;
const WIDTH = 100;
const HEIGHT = 20;

/** Turns a worker's running count of tokens into a rate. */
export class RateMeter {
  #samples = [];

  rateAt(now, count) {
    const samples = this.#samples;
    samples.push({ time: now, count });
    while (samples.length > 2 && now - samples[1].time >= AVERAGE_MS) samples.shift();
    const seconds = (now - samples[0].time) / 1000;
    return seconds > 0 ? Math.max(0, count - samples[0].count) / seconds : 0;
  }
}

export class Throughput {
  #points = [];
  #figure;
  #svg;

  constructor({ rate, sparkline }) {
    this.#figure = rate;
    this.#svg = sparkline;
    sparkline.setAttribute("viewBox", `0 0 ${WIDTH} ${HEIGHT}`);
  }

  add(now, rate) {
    this.#points = [...this.#points.filter(({ time }) => now - time <= HISTORY_MS), { time: now, rate }];
    const peak = Math.max(...this.#points.map((point) => point.rate));
    const x = (time) => WIDTH * (1 - (now - time) / HISTORY_MS);
    const y = (value) => HEIGHT * (1 - value / Math.max(1, peak));
    const line = this.#points.map((point) => `${x(point.time)},${y(point.rate)}`).join(" ");
    const floor = `${WIDTH},${HEIGHT} ${x(this.#points[0].time)},${HEIGHT}`;
    this.#svg.querySelector("polyline").setAttribute("points", line);
    this.#svg.querySelector("polygon").setAttribute("points", `${line} ${floor}`);
    this.#svg.setAttribute("aria-label", `At most ${whole(peak)} tokens/s in the last minute`);
    setText(this.#figure, whole(rate));
  }
}
