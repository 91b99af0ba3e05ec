// Renders a host's replicas as markers. The shape shows the role and an icon shows the health, so that neither
// depends on colour.

/** @import { HostModel, Replica, Role } from "./cluster.js" */
/** @import { Health } from "./types.js" */
/** @import { VElement } from "./vdom.js" */
import { formatCount, formatInteger } from "./format.js";
import { h } from "./vdom.js";
import { HEALTH_LEVELS } from "./widgets.js";

/** A host card with more replicas than this uses small markers without labels. */
const MAX_LABELLED_MARKERS = 48;
const MAX_MARKERS = 400;

/** @type {Health[]} */
const HEALTH_BY_SEVERITY = ["unavailable", "degraded", "moving", "ok"];
const HEALTH_ICONS = { unavailable: "✕", degraded: "!", moving: "→", ok: "" };
const ROLE_LABELS = { master: "master", follower: "follower", learner: "building or lagging" };

/** @type {{role: Role, health: Health, label: string}[]} */
const LEGEND_ENTRIES = [
  { role: "master", health: "ok", label: ROLE_LABELS.master },
  { role: "follower", health: "ok", label: ROLE_LABELS.follower },
  { role: "learner", health: "ok", label: ROLE_LABELS.learner },
  { role: "follower", health: "moving", label: "moving" },
  { role: "follower", health: "degraded", label: "degraded" },
  { role: "follower", health: "unavailable", label: "unavailable" },
];

/**
 * Formats the host's replica counts as in "5 masters · 11 followers · 2 building".
 * @param {HostModel} host
 * @returns {string}
 */
export function formatRoleCounts({ replicas, state }) {
  const counts = { master: 0, follower: 0, learner: 0 };
  for (const { role } of replicas) counts[role] += 1;

  const labels = [formatCount(counts.master, "master"), formatCount(counts.follower, "follower")];
  if (counts.learner > 0) {
    const learnerState = state === "silent" ? "lagging" : "building";
    labels.push(`${formatInteger(counts.learner)} ${learnerState}`);
  }
  return labels.join(" · ");
}

/**
 * @param {Replica[]} replicas
 * @param {{showTableNames: boolean}} options With `showTableNames`, each marker is labelled with the partition's full
 *   name, even above `MAX_LABELLED_MARKERS`.
 * @returns {VElement}
 */
export function renderReplicaMarkers(replicas, { showTableNames }) {
  const isDense = !showTableNames && replicas.length > MAX_LABELLED_MARKERS;
  const visibleReplicas = isDense || showTableNames ? sortBySeverity(replicas).slice(0, MAX_MARKERS) : replicas;
  const markers = visibleReplicas.map(({ partitionName, partitionId, role, health }) => {
    const label = showTableNames ? partitionName : String(partitionId);
    const tooltip = `${partitionName}: ${ROLE_LABELS[role]}, ${health}`;
    return renderMarker(role, health, isDense ? "" : label, tooltip);
  });

  const omittedCount = replicas.length - visibleReplicas.length;
  return h(
    "div",
    { class: isDense ? "replica-markers dense" : "replica-markers" },
    markers,
    omittedCount > 0 && h("small", {}, `and ${formatInteger(omittedCount)} more`),
  );
}

/** @returns {VElement} */
export function renderReplicaLegend() {
  const entries = LEGEND_ENTRIES.map(({ role, health, label }) =>
    h("li", {}, renderMarker(role, health, "", label), label),
  );
  return h("ul", { class: "legend", "aria-hidden": "true" }, entries);
}

/**
 * @param {Replica[]} replicas
 * @returns {Replica[]} A copy, with the least healthy first.
 */
function sortBySeverity(replicas) {
  return replicas.toSorted((a, b) => HEALTH_BY_SEVERITY.indexOf(a.health) - HEALTH_BY_SEVERITY.indexOf(b.health));
}

/**
 * @param {Role} role
 * @param {Health} health
 * @param {string} label
 * @param {string} tooltip
 * @returns {VElement}
 */
function renderMarker(role, health, label, tooltip) {
  const levelClass = health === "ok" ? "" : HEALTH_LEVELS[health];
  const attributes = { class: `replica-marker ${role} ${levelClass}`, role: "img", title: tooltip };
  return h("span", attributes, label + HEALTH_ICONS[health]);
}
