// Renders the page header: the cluster id, maintenance mode, the time of the last update and the sign-out button.

/** @import { PageState } from "./main.js" */
/** @import { Content } from "./vdom.js" */
import { formatTime } from "./format.js";
import { h } from "./vdom.js";
import { renderBadge, renderButton } from "./widgets.js";

/**
 * @param {PageState} state
 * @param {boolean} isSignedIn
 * @returns {Content}
 */
export function renderHeader(state, isSignedIn) {
  const status = state.cluster?.status;
  const leaderTooltip = status?.controller ? `The leader is ${status.controller}` : undefined;
  return [
    status && h("span", { key: "cluster-id", class: "cluster-id" }, `cluster ${status.cluster || "not yet created"}`),
    status?.maintenance && renderBadge("warning", status.maintenance_by_hand ? "Maintenance" : "Automatic maintenance"),
    h("span", { key: "updated-at", class: "updated-at", title: leaderTooltip }, describeLastUpdate(state)),
    isSignedIn && renderButton("sign-out", "Sign out"),
  ];
}

/**
 * @param {PageState} state
 * @returns {string | null}
 */
function describeLastUpdate({ cluster, updatedAt, failure }) {
  if (!cluster) return failure ? null : "Connecting…";
  return `${failure ? "Stale since" : "Updated"} ${formatTime(updatedAt)}`;
}
