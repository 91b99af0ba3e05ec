// Renders the hosts by zone: as cards up to `MAX_CARD_LAYOUT_HOSTS`, and as tiles above that. The tile layout also
// has compact cards for the flagged hosts, which are those whose level is not "ok".

/** @import { HostModel } from "./cluster.js" */
/** @import { Content, OptionalVNode, VElement } from "./vdom.js" */
import { filterHosts } from "./cluster.js";
import { formatBytes, formatCount, formatInteger, formatMillis, formatRate } from "./format.js";
import { h } from "./vdom.js";
import { formatRoleCounts, renderReplicaLegend, renderReplicaMarkers } from "./view-replicas.js";
import { renderBadge, renderHostLink, truncateList } from "./widgets.js";

const MAX_CARD_LAYOUT_HOSTS = 12;
const MAX_VISIBLE_FLAGGED_HOSTS = 6;

/**
 * @param {HostModel[]} allHosts Sorted with the most severe condition first.
 * @param {string} filterQuery
 * @param {Set<string>} expandedLists
 * @returns {Content}
 */
export function renderHosts(allHosts, filterQuery, expandedLists) {
  if (allHosts.length === 0) return h("p", { class: "muted" }, "No host has registered.");

  const hosts = filterHosts(allHosts, filterQuery);
  const filterSummary = `Showing ${formatInteger(hosts.length)} of ${formatCount(allHosts.length, "host")}.`;
  const layout =
    hosts.length > MAX_CARD_LAYOUT_HOSTS ? renderTileLayout(hosts, expandedLists) : renderCardLayout(hosts);
  return [filterQuery && h("p", { class: "muted", role: "status" }, filterSummary), ...layout];
}

/**
 * @param {HostModel[]} hosts
 * @returns {OptionalVNode[]}
 */
function renderCardLayout(hosts) {
  const zones = renderZones(hosts, (zoneHosts) => h("div", { class: "host-cards" }, zoneHosts.map(renderFullCard)));
  return [zones, hosts.length > 0 && renderReplicaLegend()];
}

/**
 * @param {HostModel[]} hosts
 * @param {Set<string>} expandedLists
 * @returns {OptionalVNode[]}
 */
function renderTileLayout(hosts, expandedLists) {
  const flaggedHosts = hosts.filter(({ condition }) => condition.level !== "ok");
  const { visibleItems, toggleButton } = truncateList(
    "flagged hosts",
    flaggedHosts,
    MAX_VISIBLE_FLAGGED_HOSTS,
    expandedLists,
  );
  const flaggedCards = visibleItems.map(renderCompactCard);
  return [
    flaggedHosts.length > 0 && h("div", { key: "flagged-hosts", class: "flagged-hosts" }, flaggedCards),
    toggleButton,
    renderZones(hosts, (zoneHosts) => h("div", { class: "tile-grid" }, zoneHosts.map(renderTile))),
    renderTileLegend(hosts),
  ];
}

/**
 * Renders an entry for each distinct condition label among `hosts`.
 * @param {HostModel[]} hosts
 * @returns {VElement}
 */
function renderTileLegend(hosts) {
  const conditionsByLabel = new Map(hosts.map(({ condition }) => [condition.label, condition]));
  const entries = [...conditionsByLabel.values()].map(({ label, level, icon }) =>
    h("li", {}, h("span", { class: `tile ${level}` }, level !== "ok" && icon), label),
  );
  const keyboardHint = h("li", {}, "Each tile is a host. Arrow keys move the focus, and Enter opens the details.");
  return h("ul", { key: "tile-legend", class: "legend" }, entries, keyboardHint);
}

/**
 * @param {HostModel[]} hosts
 * @param {(zoneHosts: HostModel[]) => VElement} renderZoneHosts
 * @returns {VElement}
 */
function renderZones(hosts, renderZoneHosts) {
  const zones = [...new Set(hosts.map((host) => host.zone))].sort();
  const sections = zones.map((zone) => {
    const zoneHosts = hosts.filter((host) => host.zone === zone);
    const liveCount = zoneHosts.filter((host) => host.state === "live").length;
    const liveSummary = `${formatInteger(liveCount)} of ${formatInteger(zoneHosts.length)} live`;
    const heading = h("h3", {}, zone, " ", h("small", {}, liveSummary));
    return h("section", { key: zone }, heading, renderZoneHosts(zoneHosts));
  });
  return h("div", { key: "zones", class: "zones" }, sections);
}

/**
 * @param {HostModel} host
 * @returns {VElement}
 */
function renderFullCard(host) {
  const replicaMarkers = renderReplicaMarkers(host.replicas, { showTableNames: false });
  if (host.state === "silent") return renderCard(host, replicaMarkers);

  return renderCard(host, [
    replicaMarkers,
    h("small", {}, `${formatRate(host.reads_per_second)} reads/s · ${formatRate(host.writes_per_second)} writes/s`),
    h("small", {}, `lag ${formatMillis(host.lag_millis)} · ${formatBytes(host.data_bytes)} of data`),
  ]);
}

/**
 * @param {HostModel} host
 * @returns {VElement}
 */
function renderCompactCard(host) {
  return renderCard(host, h("small", {}, host.zone));
}

/**
 * @param {HostModel} host
 * @param {Content} body
 * @returns {VElement}
 */
function renderCard(host, body) {
  const { level, label, icon } = host.condition;
  return h(
    "article",
    { key: host.id, class: `host-card ${level}`, "data-action": "show-host", "data-argument": host.id },
    h("header", {}, renderHostLink(host.id), renderBadge(level, label, icon)),
    h("p", {}, formatRoleCounts(host)),
    body,
  );
}

/**
 * @param {HostModel} host
 * @param {number} index The tile's index in its zone. Only the first tile is a tab stop.
 * @returns {VElement}
 */
function renderTile(host, index) {
  const { level, label, icon } = host.condition;
  const description = `${host.id}: ${label}, ${formatRoleCounts(host)}`;
  const attributes = {
    key: host.id,
    type: "button",
    class: `tile ${level}`,
    title: description,
    "aria-label": description,
    tabindex: index === 0 ? 0 : -1,
    "data-action": "show-host",
    "data-argument": host.id,
  };
  return h("button", attributes, level !== "ok" && icon);
}
