// Renders the tables and their loading and previous versions, with the least healthy first.

/** @import { HealthCounts } from "./cluster.js" */
/** @import { Status, Table } from "./types.js" */
/** @import { Content, VElement } from "./vdom.js" */
import { countByHealth, formatTableName } from "./cluster.js";
import { formatInteger } from "./format.js";
import { h } from "./vdom.js";
import { HEALTH_LEVELS, renderBadge, truncateList } from "./widgets.js";

const MAX_VISIBLE_TABLES = 10;
const COLUMN_NAMES = ["Name", "Health", "Partitions", "Replicas", "Kind", "Durability"];
const FLAGGED_HEALTH_STATES = /** @type {const} */ (["unavailable", "degraded", "moving"]);

/**
 * @param {Status} status
 * @param {Set<string>} expandedLists
 * @returns {Content}
 */
export function renderTables(status, expandedLists) {
  const tables = [...status.tables, ...status.versions];
  const entries = tables.map((table) => ({ table, counts: countByHealth(table.partitions) }));
  entries.sort((a, b) => b.counts.unavailable - a.counts.unavailable || b.counts.degraded - a.counts.degraded);
  const { visibleItems, toggleButton } = truncateList("tables", entries, MAX_VISIBLE_TABLES, expandedLists);

  const headerCells = COLUMN_NAMES.map((name) => h("th", { scope: "col" }, name));
  const tableHead = h("thead", {}, h("tr", {}, headerCells));
  const tableBody = h("tbody", {}, visibleItems.map(renderTableRow));
  return [
    h("header", {}, h("h2", {}, "Tables")),
    h("div", { class: "scroll-container" }, h("table", {}, tableHead, tableBody)),
    toggleButton,
  ];
}

/**
 * @param {{table: Table, counts: HealthCounts}} entry
 * @returns {VElement}
 */
function renderTableRow({ table, counts }) {
  const flaggedStates = FLAGGED_HEALTH_STATES.filter((health) => counts[health] > 0);
  const badges = flaggedStates.map((health) =>
    renderBadge(HEALTH_LEVELS[health], `${formatInteger(counts[health])} ${health}`),
  );
  return h(
    "tr",
    { key: table.id },
    h("th", { scope: "row" }, formatTableName(table)),
    h("td", {}, badges.length > 0 ? badges : renderBadge("ok", "healthy")),
    h("td", {}, formatInteger(counts.total)),
    h("td", {}, formatInteger(table.replicas)),
    h("td", {}, table.kind),
    h("td", {}, table.kind === "replicated" ? table.durability : "–"),
  );
}
