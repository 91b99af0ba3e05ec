// Renders the row of cluster-wide metrics.

/** @import { ClusterModel } from "./cluster.js" */
/** @import { LoadSample } from "./history.js" */
/** @import { Host } from "./types.js" */
/** @import { Content, VElement } from "./vdom.js" */
import { formatInteger, formatMillis, formatRate, formatSeconds } from "./format.js";
import { renderSparkline } from "./history.js";
import { h } from "./vdom.js";

/**
 * @param {ClusterModel} cluster
 * @param {LoadSample[]} history
 * @returns {VElement}
 */
export function renderMetrics({ status, hosts, healthCounts, load }, history) {
  const { total, unavailable, degraded, moving } = healthCounts;
  const partitionBreakdown = formatNonzeroCounts({ unavailable, degraded, moving });

  /** @type {(state: Host["state"]) => number} */
  const countHosts = (state) => hosts.filter((host) => host.state === state).length;
  const hostBreakdown = formatNonzeroCounts({
    silent: countHosts("silent"),
    joining: countHosts("joining"),
    draining: countHosts("draining"),
  });

  const backupAge = status.backups ? formatSeconds(status.signals.backup_age_seconds) : "unknown";
  return h(
    "dl",
    {},
    renderMetric("Partitions available", renderFraction(total - unavailable, total), partitionBreakdown),
    renderMetric("Hosts live", renderFraction(countHosts("live"), hosts.length), hostBreakdown),
    renderMetric("Reads per second", formatRate(load.readsPerSecond), renderSparkline(history, "readsPerSecond")),
    renderMetric("Writes per second", formatRate(load.writesPerSecond), renderSparkline(history, "writesPerSecond")),
    renderMetric("Maximum lag", formatMillis(load.maxLagMillis), renderSparkline(history, "maxLagMillis")),
    renderMetric("Backup age", backupAge, status.backups),
  );
}

/**
 * Formats `counts` as in "1 silent, 2 joining", with a no-break space after each number.
 * @param {Record<string, number>} counts
 * @returns {string}
 */
function formatNonzeroCounts(counts) {
  const nonzeroEntries = Object.entries(counts).filter(([, count]) => count > 0);
  return nonzeroEntries.map(([label, count]) => `${formatInteger(count)}\u00a0${label}`).join(", ");
}

/**
 * @param {string} name
 * @param {Content} value
 * @param {Content} detail A string is also shown as a tooltip, because it may be clipped.
 * @returns {VElement}
 */
function renderMetric(name, value, detail) {
  const title = typeof detail === "string" ? detail : undefined;
  return h(
    "div",
    {},
    h("dt", {}, name),
    h("dd", { class: "metric-value" }, value),
    h("dd", { class: "metric-detail", title }, detail),
  );
}

/**
 * @param {number} count
 * @param {number} total
 * @returns {Content}
 */
function renderFraction(count, total) {
  return [formatInteger(count), h("small", {}, ` of ${formatInteger(total)}`)];
}
