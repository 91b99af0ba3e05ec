// Renders each view into its container in index.html.

/** @import { PageState } from "./main.js" */
/** @import { Content } from "./vdom.js" */
import { getElement } from "./dom.js";
import { patchContainer } from "./patch.js";
import { getToken } from "./token.js";
import { renderGroup } from "./view-group.js";
import { renderHeader } from "./view-header.js";
import { renderHostDetails } from "./view-host-details.js";
import { renderHosts } from "./view-hosts.js";
import { renderMetrics } from "./view-metrics.js";
import { renderMoves } from "./view-moves.js";
import { renderStaleBanner } from "./view-stale-banner.js";
import { renderSummary } from "./view-summary.js";
import { renderTables } from "./view-tables.js";
import { renderTimeline } from "./view-timeline.js";

/** @param {PageState} state */
export function renderPage(state) {
  const { cluster, failure, expandedLists, selectedHostId } = state;
  const isStale = failure !== null;
  const isSignedIn = getToken() !== null;

  document.title = getPageTitle(state);
  setContent("header-status", renderHeader(state, isSignedIn));
  setContent("stale-banner", renderStaleBanner(state, Date.now()));

  const mainElement = getElement("cluster", HTMLElement);
  mainElement.hidden = !cluster;
  mainElement.className = isStale ? "stale" : "";
  if (!cluster) return;

  setContent("summary", renderSummary(cluster.status, isStale, expandedLists));
  setContent("metrics", renderMetrics(cluster, state.loadHistory));
  setContent("hosts", renderHosts(cluster.hosts, state.hostFilter, expandedLists));
  setContent("moves", renderMoves(cluster.status.moves, expandedLists));
  setContent("tables", renderTables(cluster.status, expandedLists));
  setContent("group", renderGroup(cluster.status, expandedLists));
  setContent("timeline", renderTimeline(state.events, state.eventsError, expandedLists));
  setContent("host-dialog", selectedHostId !== null && renderHostDetails(cluster, selectedHostId, isStale));
}

/**
 * @param {string} containerId
 * @param {Content} content
 */
function setContent(containerId, content) {
  patchContainer(getElement(containerId, HTMLElement), content);
}

/**
 * @param {PageState} state
 * @returns {string}
 */
function getPageTitle({ cluster, failure }) {
  if (failure) return failure.statusCode === 401 ? "Sign in · Drystone" : "Controller unavailable · Drystone";
  return cluster ? `${cluster.status.summary} · Drystone` : "Drystone";
}
