// Defines the operator actions: the request that each sends, and the text of its confirmation dialog.

/** @import { Group } from "./types.js" */
import { formatCount, formatInteger } from "./format.js";

/**
 * @typedef {object} Action
 * @property {string} title
 * @property {string} submitLabel
 * @property {number} [initialSize] If set, the dialog has a group size input with this initial value.
 * @property {(size: number) => string} describeEffect
 * @property {string} path
 * @property {(size: number) => object} buildBody
 */

/**
 * @param {Group} group
 * @returns {Action}
 */
export function createScaleAction(group) {
  return {
    title: `Scale ${group.name}?`,
    submitLabel: "Scale",
    initialSize: group.desired,
    describeEffect: (size) => describeScaling(group.desired, size),
    path: "/v1/scale",
    buildBody: (size) => ({ hosts: size }),
  };
}

/**
 * @param {number} currentSize
 * @param {number} newSize
 * @returns {string}
 */
function describeScaling(currentSize, newSize) {
  if (!Number.isInteger(newSize) || newSize < 1) return "The number of hosts must be a positive integer.";
  if (newSize === currentSize) return `The desired size is already ${formatInteger(currentSize)}.`;

  const sizeChange = `The desired size changes from ${formatInteger(currentSize)} to ${formatInteger(newSize)}.`;
  const hostCount = formatCount(Math.abs(newSize - currentSize), "host");
  return newSize > currentSize
    ? `${sizeChange} The group launches ${hostCount}, and Drystone rebalances the data across all hosts.`
    : `${sizeChange} Drystone moves the data off ${hostCount}, which the group then terminates.`;
}

/**
 * @param {string} hostId
 * @returns {Action}
 */
export function createDrainAction(hostId) {
  return createOperationAction({
    title: `Drain ${hostId}?`,
    submitLabel: "Drain",
    effect:
      "The host's masters and replicas move to other hosts, and it keeps running in the group. " +
      "While there are too few other hosts or zones, only its masters move.",
    body: { operation: "drain", host: hostId },
  });
}

/**
 * @param {string} hostId
 * @returns {Action}
 */
export function createUndrainAction(hostId) {
  return createOperationAction({
    title: `Undrain ${hostId}?`,
    submitLabel: "Undrain",
    effect:
      "The host is eligible for masters and replicas again, so data will move to it. " +
      "Any reservation to stop it is released.",
    body: { operation: "undrain", host: hostId },
  });
}

/** @returns {Action} */
export function createEnterMaintenanceAction() {
  return createOperationAction({
    title: "Enter maintenance mode?",
    submitLabel: "Enter maintenance",
    effect:
      "Failover and the rebuilding of missing replicas continue. Until you end maintenance mode, Drystone does not " +
      "rebalance, drain or drop replicas, replace a silent host or scale in, and the group does not replace " +
      "unhealthy instances.",
    body: { operation: "maintenance", on: true },
  });
}

/** @returns {Action} */
export function createEndMaintenanceAction() {
  return createOperationAction({
    title: "End maintenance mode?",
    submitLabel: "End maintenance",
    effect:
      "Deferred work resumes: replicas are moved and dropped, silent hosts are replaced, and instances may be " +
      "terminated. If too many hosts are silent, maintenance mode stays on until they report.",
    body: { operation: "maintenance", on: false },
  });
}

/**
 * Creates an action that has no inputs, and posts `body` to `/v1/operations`.
 * @param {{title: string, submitLabel: string, effect: string, body: object}} operation
 * @returns {Action}
 */
function createOperationAction({ title, submitLabel, effect, body }) {
  return { title, submitLabel, describeEffect: () => effect, path: "/v1/operations", buildBody: () => body };
}
