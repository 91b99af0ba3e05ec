// The entry point. Owns the page state, and updates it on API responses and user input.

/** @import { Action } from "./actions.js" */
/** @import { ApiFailure, ApiResult } from "./api.js" */
/** @import { ClusterModel } from "./cluster.js" */
/** @import { LoadSample } from "./history.js" */
/** @import { ControllerEvent, Status } from "./types.js" */
import * as actions from "./actions.js";
import { getJson } from "./api.js";
import { buildClusterModel } from "./cluster.js";
import { openConfirmDialog } from "./confirm-dialog.js";
import { getElement } from "./dom.js";
import { appendSample } from "./history.js";
import { startPolling } from "./poll.js";
import { renderPage } from "./render.js";
import { addSignInListener, hideSignInForm, showSignInForm, signOut } from "./sign-in.js";
import { handleTileKeydown } from "./tile-navigation.js";
import { getToken } from "./token.js";

/**
 * @typedef {object} PageState
 * @property {ClusterModel | null} cluster The model of the last successful status response.
 * @property {number} updatedAt When that response arrived, in Unix milliseconds.
 * @property {ApiFailure | null} failure Set if the latest refresh failed, in which case `cluster` is stale.
 * @property {LoadSample[]} loadHistory
 * @property {ControllerEvent[]} events
 * @property {string | null} eventsError
 * @property {string} hostFilter
 * @property {Set<string>} expandedLists The names of the lists that are shown in full rather than truncated.
 * @property {string | null} selectedHostId The host whose details dialog is open.
 */

const filterInput = getElement("host-filter", HTMLInputElement);
const hostDialog = getElement("host-dialog", HTMLDialogElement);

/** @type {PageState} */
let state = {
  cluster: null,
  updatedAt: 0,
  failure: null,
  loadHistory: [],
  events: [],
  eventsError: null,
  hostFilter: "",
  expandedLists: new Set(),
  selectedHostId: null,
};

/**
 * Renders the new state before storing it, so that a state that throws during rendering is discarded.
 * @param {Partial<PageState>} changes
 */
function updateState(changes) {
  const nextState = { ...state, ...changes };
  renderPage(nextState);
  state = nextState;
}

/**
 * Fetches the status, and then the events.
 * @returns {Promise<number | null>} The total length of the response bodies, or null to pause polling until sign-in.
 */
async function refreshCluster() {
  const requestToken = getToken();
  /** @type {ApiResult<Status>} */
  const statusResult = await getJson("/v1/status");
  // If the token changed while the request was in flight, a 401 does not apply to the new token.
  if (requestToken !== getToken()) return 0;

  if (!statusResult.ok && statusResult.statusCode === 401) {
    showSignInForm(statusResult);
    updateState({ cluster: null, failure: statusResult });
    return null;
  }
  hideSignInForm();
  if (!statusResult.ok) {
    updateState({ failure: statusResult });
    return 0;
  }

  const cluster = buildClusterModel(statusResult.body);
  const now = Date.now();
  const loadHistory = appendSample(state.loadHistory, { time: now, ...cluster.load });
  updateState({ cluster, updatedAt: now, failure: null, loadHistory });

  /** @type {ApiResult<ControllerEvent[]>} */
  const eventsResult = await getJson("/v1/events");
  if (!eventsResult.ok) {
    updateState({ eventsError: eventsResult.error });
    return statusResult.bodyLength;
  }
  updateState({ events: eventsResult.body, eventsError: null });
  return statusResult.bodyLength + eventsResult.bodyLength;
}

/**
 * Marks the page as stale when a refresh throws, so that the last summary does not appear to be current. A controller
 * of another version may respond with a different schema.
 * @param {unknown} error
 * @returns {number} A response length of 0, which selects the minimum poll interval.
 */
function handleRefreshError(error) {
  const message = `cannot parse the response, so try reloading the page: ${error}`;
  updateState({ failure: { ok: false, statusCode: null, error: message } });
  return 0;
}

const requestRefresh = startPolling(() => refreshCluster().catch(handleRefreshError));

/** @param {Action} action */
function confirmAction(action) {
  openConfirmDialog(action, requestRefresh);
}

function confirmScaling() {
  const group = state.cluster?.status.group;
  if (group) confirmAction(actions.createScaleAction(group));
}

/** @param {string} hostId */
function openHostDialog(hostId) {
  updateState({ selectedHostId: hostId });
  if (!hostDialog.open) hostDialog.showModal();
}

function handleHostDialogClose() {
  // The close event is dispatched asynchronously, so the dialog may already have been reopened.
  if (!hostDialog.open) updateState({ selectedHostId: null });
}

/** @param {string} listName */
function toggleList(listName) {
  const expandedLists = new Set(state.expandedLists);
  if (expandedLists.has(listName)) {
    expandedLists.delete(listName);
  } else {
    expandedLists.add(listName);
  }
  updateState({ expandedLists });
}

/**
 * Maps an element's `data-action` to a handler, which receives the element's `data-argument`.
 * @type {Record<string, (argument: string) => void>}
 */
const CLICK_HANDLERS = {
  "show-host": openHostDialog,
  "close-host": () => hostDialog.close(),
  "toggle-list": toggleList,
  scale: confirmScaling,
  drain: (hostId) => confirmAction(actions.createDrainAction(hostId)),
  undrain: (hostId) => confirmAction(actions.createUndrainAction(hostId)),
  "enter-maintenance": () => confirmAction(actions.createEnterMaintenanceAction()),
  "end-maintenance": () => confirmAction(actions.createEndMaintenanceAction()),
  "sign-out": signOut,
};

/** @param {MouseEvent} event */
function handleClick({ target }) {
  const control = target instanceof Element && target.closest("[data-action]");
  if (!(control instanceof HTMLElement)) return;

  // Selecting text in a host card also fires a click on the card, which must not open the dialog.
  const hasTextSelection = getSelection()?.type === "Range";
  if (hasTextSelection && !(control instanceof HTMLButtonElement)) return;

  const { action = "", argument = "" } = control.dataset;
  CLICK_HANDLERS[action]?.(argument);
}

document.addEventListener("click", handleClick);
document.addEventListener("keydown", handleTileKeydown);
filterInput.addEventListener("input", () => updateState({ hostFilter: filterInput.value }));
hostDialog.addEventListener("close", handleHostDialogClose);
addSignInListener(requestRefresh);
renderPage(state);
