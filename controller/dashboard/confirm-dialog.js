// The dialog that confirms every action, sends its request and shows the result.

/** @import { Action } from "./actions.js" */
/** @import { ApiResult } from "./api.js" */
/** @import { StatusLevel } from "./cluster.js" */
import { postJson } from "./api.js";
import { getElement } from "./dom.js";
import { formatCount } from "./format.js";

/** @typedef {ApiResult<{message?: string, hosts?: number}>} ActionResult */

const dialog = getElement("confirm-dialog", HTMLDialogElement);
const form = getElement("confirm-form", HTMLFormElement);
const heading = getElement("confirm-title", HTMLElement);
const sizeField = getElement("confirm-size-field", HTMLElement);
const sizeInput = getElement("confirm-size", HTMLInputElement);
const effectText = getElement("confirm-effect", HTMLElement);
const resultNotice = getElement("confirm-result", HTMLElement);
const closeButton = getElement("confirm-close", HTMLButtonElement);
const submitButton = getElement("confirm-submit", HTMLButtonElement);

/** @type {Action | null} */
let currentAction = null;

/**
 * @param {Action} action
 * @param {() => void} onComplete Called when the request completes, whether or not it succeeded.
 */
export function openConfirmDialog(action, onComplete) {
  currentAction = action;
  heading.textContent = action.title;

  const hasSizeInput = action.initialSize !== undefined;
  sizeField.hidden = !hasSizeInput;
  sizeInput.disabled = !hasSizeInput;
  sizeInput.value = String(action.initialSize ?? "");
  sizeInput.oninput = () => updateEffect(action);

  submitButton.hidden = false;
  submitButton.textContent = action.submitLabel;
  closeButton.textContent = "Cancel";
  closeButton.onclick = () => dialog.close();
  form.onsubmit = (event) => {
    event.preventDefault();
    submitAction(action).then(onComplete);
  };

  updateEffect(action);
  dialog.showModal();
}

/**
 * Describes the effect of `action` at the entered size, and clears any previous result.
 * @param {Action} action
 */
function updateEffect(action) {
  const size = sizeInput.valueAsNumber;
  effectText.textContent = action.describeEffect(size);
  submitButton.disabled = size === action.initialSize;
  showResult("", "");
}

/**
 * @param {Action} action
 * @returns {Promise<void>}
 */
async function submitAction(action) {
  const body = action.buildBody(sizeInput.valueAsNumber);
  sizeInput.disabled = true;
  submitButton.disabled = true;
  // The request cannot be cancelled once it is sent.
  closeButton.textContent = "Close";
  closeButton.focus();
  showResult("working", "Sending…");

  /** @type {ActionResult} */
  const result = await postJson(action.path, body);
  // The dialog may have been reopened for another action while the request was in flight.
  if (currentAction !== action) return;

  showResult(result.ok ? "ok" : "critical", describeResult(result));
  submitButton.hidden = result.ok;
  submitButton.disabled = result.ok;
  sizeInput.disabled = result.ok || action.initialSize === undefined;
  // A failure must be shown even if the user closed the dialog before the response arrived.
  if (!result.ok && !dialog.open) dialog.showModal();
}

/**
 * @param {ActionResult} result
 * @returns {string}
 */
function describeResult(result) {
  if (result.ok) {
    return result.body.message ?? `The desired size is now ${formatCount(result.body.hosts ?? 0, "host")}.`;
  }
  if (result.statusCode === null) return `The action may or may not have been applied: ${result.error}`;
  return `${result.statusCode < 500 ? "Rejected" : "Failed"}: ${result.error}`;
}

/**
 * @param {StatusLevel | ""} level
 * @param {string} message
 */
function showResult(level, message) {
  resultNotice.className = `notice ${level}`;
  resultNotice.textContent = message;
}
