// An INCR workload for ioredis that detects lost and duplicated writes.

/** @import { Cluster, Redis } from "ioredis" */

const assert = require("node:assert/strict");
const { randomUUID } = require("node:crypto");
const { setTimeout: sleep } = require("node:timers/promises");
const { Command } = require("ioredis");
const { getPartitionIndex, waitUntil } = require("./cluster");

/**
 * @typedef {object} Counter
 * @property {string} key
 * @property {number} acknowledgedValue The value that the last successful INCR returned.
 * @property {number} inDoubtCount Failed increments that may have been applied and have not been observed yet.
 */

const ROUND_INTERVAL_MILLIS = 20;
const HASH_TAGS = findHashTags();

/**
 * Returns one hash tag for each of the 16 partitions of the `default` table.
 * @returns {string[]}
 */
function findHashTags() {
  const hashTagByPartition = new Map();
  for (let candidate = 0; candidate < 200; candidate++) {
    const hashTag = String(candidate);
    const slot = new Command("get", [hashTag]).getSlot();
    hashTagByPartition.set(getPartitionIndex(slot), hashTag);
  }
  return [...hashTagByPartition.values()];
}

/** Increments one counter in each partition, and checks every value that INCR returns. */
class CounterWorker {
  /** @type {Error[]} */
  errors = [];
  successfulRoundCount = 0;
  /** @type {Counter[]} */
  counters = HASH_TAGS.map((hashTag) => ({
    key: `{${hashTag}}${randomUUID()}`,
    acknowledgedValue: 0,
    inDoubtCount: 0,
  }));

  /**
   * @param {Cluster | Redis} client
   * @param {object} options
   * @param {boolean} options.mayResend Whether `client` resends a command whose reply was lost, which can apply a
   *   write twice.
   */
  constructor(client, { mayResend }) {
    this.client = client;
    this.mayResend = mayResend;
  }

  /** @param {AbortSignal} abortSignal */
  async run(abortSignal) {
    while (!abortSignal.aborted) {
      const successes = await Promise.all(this.counters.map((counter) => this.incrementCounter(counter)));
      if (successes.every(Boolean)) {
        this.successfulRoundCount += 1;
      }
      await sleep(ROUND_INTERVAL_MILLIS);
    }
  }

  /**
   * @param {Counter} counter
   * @returns {Promise<boolean>} Whether the command succeeded.
   */
  async incrementCounter(counter) {
    const { key } = counter;
    let value;
    try {
      value = await this.client.incr(key);
    } catch (error) {
      this.errors.push(error);
      counter.inDoubtCount += 1;
      return false;
    }

    const expectedValue = counter.acknowledgedValue + 1;
    const extraIncrements = value - expectedValue;
    assert(extraIncrements >= 0, `lost write: INCR ${key} returned ${value}, expected at least ${expectedValue}`);
    if (!this.mayResend) {
      const maxValue = expectedValue + counter.inDoubtCount;
      assert(value <= maxValue, `duplicate write: INCR ${key} returned ${value}, expected at most ${maxValue}`);
    }
    counter.acknowledgedValue = value;
    counter.inDoubtCount -= extraIncrements;
    return true;
  }
}

/**
 * Waits until every worker has written to every partition since this call.
 * @param {CounterWorker[]} workers
 */
async function waitForProgress(workers) {
  // The current round may have started before this call, so only the second round proves progress.
  const targetRoundCounts = workers.map((worker) => worker.successfulRoundCount + 2);
  for (const [index, worker] of workers.entries()) {
    const hasProgressed = () => worker.successfulRoundCount >= targetRoundCounts[index];
    await waitUntil(`worker ${index} has written to every partition`, hasProgressed);
  }
}

/**
 * Runs `workers` concurrently with `action`, and waits for progress before and after `action`.
 * @param {CounterWorker[]} workers
 * @param {() => Promise<void>} action
 */
async function runWorkload(workers, action) {
  const abortController = new AbortController();

  async function runActionAndStopWorkers() {
    try {
      await waitForProgress(workers);
      await action();
      await waitForProgress(workers);
    } finally {
      abortController.abort();
    }
  }

  const workerPromises = workers.map((worker) => worker.run(abortController.signal));
  await Promise.all([...workerPromises, runActionAndStopWorkers()]);
}

module.exports = { CounterWorker, runWorkload, waitForProgress };
