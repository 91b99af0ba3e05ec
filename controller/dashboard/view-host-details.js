// Renders the dialog that shows one host's details.

/** @import { ClusterModel, HostModel } from "./cluster.js" */
/** @import { Move } from "./types.js" */
/** @import { Content, OptionalVNode } from "./vdom.js" */
import { formatBytes, formatInteger, formatMillis, formatRate } from "./format.js";
import { h } from "./vdom.js";
import { renderMoveList } from "./view-moves.js";
import { formatRoleCounts, renderReplicaLegend, renderReplicaMarkers } from "./view-replicas.js";
import { renderProblemList } from "./view-summary.js";
import { renderBadge, renderButton, renderPropertyList } from "./widgets.js";

const STALE_MESSAGE = "The controller is unavailable, so these details are stale.";

/**
 * @param {ClusterModel} cluster
 * @param {string} hostId
 * @param {boolean} isStale
 * @returns {Content}
 */
export function renderHostDetails({ hosts, status }, hostId, isStale) {
  const host = hosts.find(({ id }) => id === hostId);
  const activeMoves = status.moves.filter(
    ({ from, to, stage }) => (from === hostId || to === hostId) && stage !== "waiting",
  );
  return [
    h(
      "header",
      {},
      h("h2", { id: "host-title" }, hostId),
      host && renderBadge(host.condition.level, host.condition.label, host.condition.icon),
      renderButton("close-host", "Close"),
    ),
    isStale && h("p", { key: "stale", class: "notice critical" }, STALE_MESSAGE),
    ...(host ? renderDialogBody(host, activeMoves) : [h("p", {}, "This host is not in the cluster.")]),
  ];
}

/**
 * @param {HostModel} host
 * @param {Move[]} activeMoves
 * @returns {OptionalVNode[]}
 */
function renderDialogBody(host, activeMoves) {
  /** @type {(formattedValue: string) => string} */
  const maskIfSilent = (formattedValue) => (host.state === "silent" ? "unknown" : formattedValue);
  const replicaMarkers = renderReplicaMarkers(host.replicas, { showTableNames: true });
  const drainButton = host.drained
    ? renderButton("undrain", "Undrain…", host.id)
    : renderButton("drain", "Drain…", host.id);
  return [
    host.problems.length > 0 && renderProblemList(host.problems),
    renderPropertyList([
      ["Zone", host.rack ? `${host.zone}, rack ${host.rack}` : host.zone],
      ["Address", host.address],
      ["Version", host.version || "unknown"],
      ["Data", maskIfSilent(formatBytes(host.data_bytes))],
      ["Free disk", maskIfSilent(formatBytes(host.free_bytes))],
      ["Clients", maskIfSilent(formatInteger(host.clients))],
      ["Reads per second", maskIfSilent(formatRate(host.reads_per_second))],
      ["Writes per second", maskIfSilent(formatRate(host.writes_per_second))],
      ["Lag", maskIfSilent(formatMillis(host.lag_millis))],
    ]),
    activeMoves.length > 0 && h("section", { key: "moves" }, h("h3", {}, "Active moves"), renderMoveList(activeMoves)),
    h("section", {}, h("h3", {}, formatRoleCounts(host)), replicaMarkers, renderReplicaLegend()),
    h("footer", {}, drainButton),
  ];
}
