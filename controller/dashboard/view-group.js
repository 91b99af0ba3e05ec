// Renders the Auto Scaling group's panel, with the scaling and maintenance mode buttons.

/** @import { Group, Status } from "./types.js" */
/** @import { Content, OptionalVNode } from "./vdom.js" */
import { formatInteger } from "./format.js";
import { h } from "./vdom.js";
import { renderButton, renderHostLink, renderPropertyList, truncateList } from "./widgets.js";

const MAX_VISIBLE_HOOKS = 4;
const AUTOMATIC_MAINTENANCE_MESSAGE = "Maintenance mode began automatically, and ends when fewer hosts are silent.";

/**
 * @param {Status} status
 * @param {Set<string>} expandedLists
 * @returns {Content}
 */
export function renderGroup({ group, maintenance, maintenance_by_hand: isManualMaintenance }, expandedLists) {
  const maintenanceButton = isManualMaintenance
    ? renderButton("end-maintenance", "End maintenance…")
    : renderButton("enter-maintenance", "Enter maintenance…");
  return [
    h("header", {}, h("h2", {}, "Group"), h("span", { class: "muted" }, group?.name ?? "None")),
    ...(group ? renderCapacity(group, expandedLists) : []),
    maintenance && !isManualMaintenance && h("p", { class: "muted" }, AUTOMATIC_MAINTENANCE_MESSAGE),
    h("footer", {}, group && renderButton("scale", "Scale…"), maintenanceButton),
  ];
}

/**
 * Renders the group's instance counts and open lifecycle hooks.
 * @param {Group} group
 * @param {Set<string>} expandedLists
 * @returns {OptionalVNode[]}
 */
function renderCapacity({ desired, in_service: inServiceCount, hooks }, expandedLists) {
  const { visibleItems, toggleButton } = truncateList("hooks", hooks, MAX_VISIBLE_HOOKS, expandedLists);
  const hookRows = visibleItems.map(({ instance, hook }) =>
    h("li", { key: instance }, renderHostLink(instance), h("span", { class: "muted" }, `${hook} hook`)),
  );
  return [
    renderPropertyList([
      ["Desired", formatInteger(desired)],
      ["In service", formatInteger(inServiceCount)],
      ["Open hooks", formatInteger(hooks.length)],
    ]),
    hooks.length > 0 && h("ul", { class: "row-list" }, hookRows),
    toggleButton,
  ];
}
