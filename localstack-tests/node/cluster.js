// Admin API helpers that the client test scripts share.
//
// The Rust harness starts the cluster, and passes its entry port in `REDIS` and its admin API URL in `ADMIN`.

const assert = require("node:assert/strict");
const { setTimeout: sleep } = require("node:timers/promises");

/** @typedef {{ host: string, port: number }} Endpoint */
/** @typedef {{ id: string, address: string, entry_address: string, pid: number }} HostStatus */
/** @typedef {{ partitions: { followers: string[] }[] }} TableStatus */
/** @typedef {{ settled: boolean, hosts: HostStatus[], tables: TableStatus[] }} ClusterStatus */

const TIMEOUT_MILLIS = 120_000;
const POLL_INTERVAL_MILLIS = 20;
/** The `default` table of `drystone dev` divides the 16,384 hash slots into 16 partitions. */
const SLOTS_PER_PARTITION = 1024;

/**
 * Polls `check` until it returns true. Fails after `TIMEOUT_MILLIS`.
 * @param {string} description
 * @param {() => boolean | Promise<boolean>} check
 */
async function waitUntil(description, check) {
  const deadline = performance.now() + TIMEOUT_MILLIS;
  while (!(await check())) {
    assert(performance.now() < deadline, `timed out after ${TIMEOUT_MILLIS} ms waiting until ${description}`);
    await sleep(POLL_INTERVAL_MILLIS);
  }
}

/**
 * @param {string} address `HOST:PORT`
 * @returns {Endpoint}
 */
function parseEndpoint(address) {
  const [host, port] = address.split(":");
  return { host, port: Number(port) };
}

/** @returns {Endpoint} */
function getEntryEndpoint() {
  return parseEndpoint(process.env.REDIS);
}

/**
 * Returns the index of the `default` table's partition that contains `slot`.
 * @param {number} slot
 * @returns {number}
 */
function getPartitionIndex(slot) {
  return Math.floor(slot / SLOTS_PER_PARTITION);
}

/**
 * Sends a POST with `body`, or a GET if it is omitted. Asserts HTTP 200, and returns the decoded response.
 * @param {string} path
 * @param {object} [body]
 * @returns {Promise<any>}
 */
async function callAdminApi(path, body) {
  const method = body === undefined ? "GET" : "POST";
  const response = await fetch(process.env.ADMIN + path, {
    method,
    body: JSON.stringify(body),
    headers: { "content-type": "application/json" },
  });
  const responseText = await response.text();
  assert.equal(response.status, 200, `${method} ${path} returned HTTP ${response.status}: ${responseText}`);
  return JSON.parse(responseText);
}

/**
 * @param {string} operation
 * @param {object} fields
 */
async function submitOperation(operation, fields) {
  await callAdminApi("/v1/operations", { operation, ...fields });
}

/** @returns {Promise<ClusterStatus>} */
function getStatus() {
  return callAdminApi("/v1/status?fresh=true");
}

/** @returns {Promise<HostStatus[]>} */
async function getHosts() {
  const status = await getStatus();
  return status.hosts;
}

/**
 * Waits until the cluster has `hostCount` hosts and no pending replica moves.
 * @param {number} hostCount
 * @param {string} [removedHostId] A host that must also have left the cluster.
 */
async function waitUntilSettled(hostCount, removedHostId) {
  await waitUntil(`the cluster has settled with ${hostCount} hosts`, async () => {
    const { settled, hosts } = await getStatus();
    return settled && hosts.length === hostCount && hosts.every((host) => host.id !== removedHostId);
  });
}

/** Replaces the hosts one at a time, and waits for the cluster to settle after each. */
async function replaceEveryHost() {
  const originalHosts = await getHosts();
  for (const host of originalHosts) {
    await submitOperation("replace", { host: host.id });
    await waitUntilSettled(originalHosts.length, host.id);
  }
}

/** @param {number} hostCount */
async function scaleCluster(hostCount) {
  await callAdminApi("/v1/scale", { hosts: hostCount });
  await waitUntilSettled(hostCount);
}

module.exports = {
  getEntryEndpoint,
  getHosts,
  getPartitionIndex,
  getStatus,
  parseEndpoint,
  replaceEveryHost,
  scaleCluster,
  submitOperation,
  waitUntil,
  waitUntilSettled,
};
