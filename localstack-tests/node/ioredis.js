// Tests ioredis, as a cluster client and as a plain client.
//
// Usage: node ioredis.js defaults|faults

/** @import { Readable } from "node:stream" */
/** @import { ChainableCommander, ClusterOptions, RedisOptions } from "ioredis" */
/** @import { Endpoint, HostStatus } from "./cluster" */

const assert = require("node:assert/strict");
const { Cluster, Redis } = require("ioredis");
const cluster = require("./cluster");
const { startLossyProxy } = require("./lossy_proxy");
const { CounterWorker, runWorkload, waitForProgress } = require("./workload");

/** @typedef {Cluster | Redis} Client */
/** @typedef {{ isCluster: boolean, mayResend: boolean }} ClientConfiguration */

const ENTRY_ENDPOINT = cluster.getEntryEndpoint();

// These options must match the ones that docs/clients.md recommends.
const TIMEOUT_OPTIONS = { socketTimeout: 5000 };
const CLUSTER_NO_RETRY_OPTIONS = { retryDelayOnFailover: 0 };
const PLAIN_NO_RETRY_OPTIONS = { autoResendUnfulfilledCommands: false };

/** @type {ClientConfiguration[]} */
const DOCUMENTED_CONFIGURATIONS = [
  { isCluster: true, mayResend: true },
  { isCluster: true, mayResend: false },
  { isCluster: false, mayResend: true },
  { isCluster: false, mayResend: false },
];

/** Without an "error" listener, ioredis logs every connection error. The affected commands still fail. */
function ignoreConnectionError() {}

/**
 * @param {ClusterOptions} [options]
 * @param {Endpoint} [endpoint]
 * @returns {Cluster}
 */
function createClusterClient(options, endpoint = ENTRY_ENDPOINT) {
  const client = new Cluster([endpoint], options);
  client.on("error", ignoreConnectionError);
  return client;
}

/**
 * @param {RedisOptions} [options]
 * @param {Endpoint} [endpoint]
 * @returns {Redis}
 */
function createPlainClient(options, endpoint = ENTRY_ENDPOINT) {
  const client = new Redis({ ...endpoint, ...options });
  client.on("error", ignoreConnectionError);
  return client;
}

/**
 * Creates a client as docs/clients.md recommends. Retries are disabled unless `mayResend` is true.
 * @param {ClientConfiguration} configuration
 * @param {Endpoint} [endpoint]
 * @param {ClusterOptions} [extraClusterOptions] Ignored for a plain client.
 * @returns {Client}
 */
function createDocumentedClient({ isCluster, mayResend }, endpoint, extraClusterOptions) {
  if (!isCluster) {
    const retryOptions = mayResend ? {} : PLAIN_NO_RETRY_OPTIONS;
    return createPlainClient({ ...TIMEOUT_OPTIONS, ...retryOptions }, endpoint);
  }

  const retryOptions = mayResend ? {} : CLUSTER_NO_RETRY_OPTIONS;
  const options = { redisOptions: TIMEOUT_OPTIONS, ...retryOptions, ...extraClusterOptions };
  const client = createClusterClient(options, endpoint);
  // `Cluster` returns to `endpoint` only after every node's connection has closed, so each must be opened eagerly.
  client.on("+node", (node) => node.connect().catch(ignoreConnectionError));
  return client;
}

/**
 * Returns `count` keys, each of which is `prefix` followed by its index.
 * @param {string} prefix
 * @param {number} count
 * @returns {string[]}
 */
function generateKeys(prefix, count) {
  return Array.from({ length: count }, (_, index) => `${prefix}${index}`);
}

/**
 * Reads a scan to completion, and returns the elements of all pages.
 * @param {Readable} scanStream
 * @returns {Promise<string[]>}
 */
async function readAllPages(scanStream) {
  const pages = await scanStream.toArray();
  return pages.flat();
}

/**
 * Executes a pipeline or a transaction, and returns each command's error or reply.
 * @param {ChainableCommander} pipeline
 * @returns {Promise<unknown[]>}
 */
async function executePipeline(pipeline) {
  const results = await pipeline.exec();
  return results.map(([error, reply]) => error ?? reply);
}

/** @param {Client} client */
async function checkStrings(client) {
  const binaryValue = Buffer.from([0, 13, 10, 255]);
  assert.equal(await client.set("text", binaryValue, "EX", 10_000), "OK");
  assert.deepEqual(await client.getBuffer("text"), binaryValue);
  assert((await client.ttl("text")) > 0);
  assert.equal(await client.set("text", "other", "NX"), null);

  // The cluster client does not split a multi-key command, so its keys share a hash tag.
  const keys = generateKeys(client.isCluster ? "{many}" : "many-", 50);
  assert.equal(await client.mset(keys.flatMap((key) => [key, key])), "OK");
  assert.deepEqual(await client.mget(keys), keys);
  assert.equal(await client.del(keys), 50);

  assert.equal(await client.incrby("number", 3), 3);
  assert.equal(await client.incrbyfloat("number", 0.5), "3.5");
  assert.equal(await client.expire("number", -1), 1);
  assert.equal(await client.del("text"), 1);
}

/** @param {Client} client */
async function checkHashesAndScans(client) {
  const fieldEntries = Array.from({ length: 300 }, (_, index) => [`field-${index}`, `${index}`]);
  const fields = Object.fromEntries(fieldEntries);
  assert.equal(await client.hset("hash", fields), 300);
  assert.deepEqual(await client.hgetall("hash"), fields);
  const scannedElements = await readAllPages(client.hscanStream("hash"));
  assert.deepEqual(new Set(scannedElements), new Set(fieldEntries.flat()));
  await assert.rejects(client.get("hash"), /WRONGTYPE/);

  const keys = generateKeys("key-", 200);
  await Promise.all(keys.map((key) => client.set(key, key)));
  const nodes = client.isCluster ? client.nodes("master") : [client];
  const keysByNode = await Promise.all(nodes.map((node) => readAllPages(node.scanStream({ match: "key-*" }))));
  assert.deepEqual(new Set(keysByNode.flat()), new Set(keys));

  const keyCounts = await Promise.all(nodes.map((node) => node.dbsize()));
  const totalKeyCount = keyCounts.reduce((sum, keyCount) => sum + keyCount);
  assert.equal(totalKeyCount, 201);
  await Promise.all(["hash", ...keys].map((key) => client.del(key)));
}

/** @param {Client} client */
async function checkPipelines(client) {
  const keys = generateKeys(client.isCluster ? "{piped}" : "piped-", 200);
  const commands = keys.flatMap((key) => [
    ["set", key, key],
    ["getdel", key],
  ]);
  const expectedReplies = keys.flatMap((key) => ["OK", key]);
  assert.deepEqual(await executePipeline(client.pipeline(commands)), expectedReplies);
}

/** @param {Client} client */
async function checkTransactions(client) {
  const transaction = client.multi().set("{t}a", 1).incr("{t}a").hset("{t}b", "f", 1);
  assert.deepEqual(await executePipeline(transaction), ["OK", 2, 1]);

  await client.watch("{t}a");
  assert.deepEqual(await executePipeline(client.multi().incr("{t}a")), [3]);

  // A write from another connection aborts the transaction.
  await client.watch("{t}a");
  await createPlainClient().set("{t}a", 100);
  assert.equal(await client.multi().incr("{t}a").exec(), null);
  assert.equal(await client.get("{t}a"), "100");
  assert.equal(await client.del("{t}a", "{t}b"), 2);
}

async function checkFollowerReads() {
  const key = "replicated";
  /** @param {Client} reader */
  const canReadValue = async (reader) => (await reader.get(key)) === "yes";

  const client = createClusterClient({ scaleReads: "slave" });
  await client.set(key, "yes");
  await cluster.waitUntil("the cluster client reads the value from a follower", () => canReadValue(client));

  const { tables, hosts } = await cluster.getStatus();
  const slot = await client.cluster("KEYSLOT", key);
  const partition = tables[0].partitions[cluster.getPartitionIndex(slot)];
  const follower = hosts.find((host) => host.id === partition.followers[0]);
  const followerClient = createPlainClient({}, cluster.parseEndpoint(follower.address));
  await assert.rejects(followerClient.get(key), /MOVED/);
  await followerClient.readonly();
  for (const reader of [followerClient, createPlainClient({ readOnly: true })]) {
    await cluster.waitUntil("a READONLY connection returns the value", () => canReadValue(reader));
  }
}

/**
 * Waits until the entry port of `host` can route DBSIZE to every master of the empty table `tableName`.
 * @param {HostStatus} host
 * @param {string} tableName
 */
async function waitForEmptyTable(host, tableName) {
  const client = createPlainClient({}, cluster.parseEndpoint(host.entry_address));
  await cluster.waitUntil(`host ${host.id} serves table ${tableName}`, async () => {
    try {
      await client.auth(tableName, "any");
    } catch {
      // AUTH fails until the host has received a topology that includes the table.
      return false;
    }
    return (await client.dbsize()) === 0;
  });
  client.disconnect();
}

async function checkTableSelection() {
  await cluster.submitOperation("create-table", { name: "users", partitions: 4, settings: {} });
  await cluster.waitUntilSettled(3);
  for (const host of await cluster.getHosts()) {
    await waitForEmptyTable(host, "users");
  }

  const usersClients = [
    createClusterClient({ redisOptions: { username: "users", password: "any" } }),
    new Redis(`redis://users:any@${process.env.REDIS}`),
  ];
  for (const usersClient of usersClients) {
    assert.equal(await usersClient.set("alice", 1), "OK");
    assert.equal(await createPlainClient().get("alice"), null);
    assert.equal(await usersClient.getdel("alice"), "1");
    usersClient.disconnect();
  }
}

async function checkPlannedChangesCauseNoErrors() {
  const workers = [
    new CounterWorker(createClusterClient(), { mayResend: true }),
    new CounterWorker(createPlainClient(), { mayResend: true }),
  ];
  await runWorkload(workers, cluster.replaceEveryHost);

  // The entry port itself follows a master handover. Retries are disabled so that they cannot hide an error.
  const noRetryClient = createPlainClient({ retryStrategy: null });
  workers.push(new CounterWorker(noRetryClient, { mayResend: false }));
  await runWorkload(workers, () => cluster.scaleCluster(4));

  const errors = workers.flatMap((worker) => worker.errors);
  assert.deepEqual(errors, []);
}

async function runDefaultsScenario() {
  for (const options of [{}, { protocol: 2 }]) {
    for (const client of [createClusterClient({ redisOptions: options }), createPlainClient(options)]) {
      await checkStrings(client);
      await checkHashesAndScans(client);
      await checkPipelines(client);
      await checkTransactions(client);
      client.disconnect();
    }
  }
  await checkFollowerReads();
  await checkTableSelection();
  await checkPlannedChangesCauseNoErrors();
}

/**
 * Drops the reply to an INCR. A client that resends applies it twice, and any other client reports an error.
 * @param {ClientConfiguration} configuration
 */
async function checkLostReply(configuration) {
  const proxyEndpoint = await startLossyProxy();
  // Without `natMap`, the cluster client would bypass the proxy and connect to the master directly.
  const client = createDocumentedClient(configuration, proxyEndpoint, { natMap: () => proxyEndpoint });
  if (configuration.mayResend) {
    await client.incr("lost");
  } else {
    await assert.rejects(client.incr("lost"));
  }
  const expectedValue = configuration.mayResend ? "2" : "1";
  assert.equal(await createPlainClient().getdel("lost"), expectedValue);
  client.disconnect();
}

/**
 * Returns the status of the host that serves the connection of `plainClient`.
 * @param {Redis} plainClient
 * @returns {Promise<HostStatus>}
 */
async function getConnectedHost(plainClient) {
  const serverInfo = await plainClient.info("server");
  const hosts = await cluster.getHosts();
  return hosts.find((host) => serverInfo.includes(`host_id:${host.id}`));
}

async function runFaultsScenario() {
  for (const configuration of DOCUMENTED_CONFIGURATIONS) {
    await checkLostReply(configuration);
  }

  const workers = DOCUMENTED_CONFIGURATIONS.map((configuration) => {
    const client = createDocumentedClient(configuration);
    return new CounterWorker(client, { mayResend: configuration.mayResend });
  });
  // Every host is a master, so any fault affects the cluster clients. Each fault targets the host that this plain
  // client is connected to, so that it also interrupts an entry port connection.
  const plainClient = workers.at(-1).client;

  await runWorkload(workers, async () => {
    const killedHost = await getConnectedHost(plainClient);
    process.kill(killedHost.pid, "SIGKILL");
    await waitForProgress(workers);
    await cluster.waitUntilSettled(3, killedHost.id);
  });

  await runWorkload(workers, async () => {
    const pausedHost = await getConnectedHost(plainClient);
    process.kill(pausedHost.pid, "SIGSTOP");
    try {
      await waitForProgress(workers);
    } finally {
      process.kill(pausedHost.pid, "SIGCONT");
    }
    await cluster.waitUntilSettled(3);
  });

  // The clients are idle during the replacement, so every host address that they have cached becomes stale.
  await cluster.replaceEveryHost();
  await runWorkload(workers, () => waitForProgress(workers));
}

const SCENARIOS = { defaults: runDefaultsScenario, faults: runFaultsScenario };

// If the event loop empties while the scenario's promise is still pending, Node exits with `process.exitCode`. The
// default of 0 would report that as a success.
process.exitCode = 1;
const runScenario = SCENARIOS[process.argv[2]];
runScenario().then(() => process.exit(0));
