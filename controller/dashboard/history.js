// Records recent load samples and renders them as sparklines. The page stores them, because the controller does not.

/** @import { Load } from "./cluster.js" */
/** @import { VElement } from "./vdom.js" */
import { h } from "./vdom.js";

/** @typedef {Load & {time: number}} LoadSample */

const RETENTION_MILLIS = 5 * 60_000;
const MIN_TIME_SPAN_MILLIS = 10_000;
const Y_AXIS_HEADROOM_FACTOR = 1.15;
const VIEW_BOX_WIDTH = 100;
const VIEW_BOX_HEIGHT = 24;

/**
 * Returns a copy of `history` with `newSample` appended, and without samples older than `RETENTION_MILLIS`.
 * @param {LoadSample[]} history
 * @param {LoadSample} newSample
 * @returns {LoadSample[]}
 */
export function appendSample(history, newSample) {
  const retainedSamples = history.filter((sample) => newSample.time - sample.time < RETENTION_MILLIS);
  return [...retainedSamples, newSample];
}

/**
 * @param {LoadSample[]} history
 * @param {keyof Load} metric
 * @returns {VElement}
 */
export function renderSparkline(history, metric) {
  const startTime = history[0]?.time ?? 0;
  const endTime = history.at(-1)?.time ?? 0;
  const timeSpan = Math.max(MIN_TIME_SPAN_MILLIS, endTime - startTime);
  const yAxisMax = Y_AXIS_HEADROOM_FACTOR * Math.max(1, ...history.map((sample) => sample[metric]));

  const points = history.map((sample) => {
    const x = (VIEW_BOX_WIDTH * (sample.time - startTime)) / timeSpan;
    const y = (VIEW_BOX_HEIGHT - 1) * (1 - sample[metric] / yAxisMax);
    return `${x.toFixed(1)},${y.toFixed(1)}`;
  });
  const viewBox = `0 0 ${VIEW_BOX_WIDTH} ${VIEW_BOX_HEIGHT}`;
  return h(
    "svg",
    { class: "sparkline", viewBox, preserveAspectRatio: "none", "aria-hidden": "true" },
    h("polyline", { points: points.join(" ") }),
  );
}
