// Derives the view model from a status response. It is computed once for each response, and shared by the views.

/** @import { Health, Host, Partition, Problem, Status, Table } from "./types.js" */

/** @typedef {"master" | "follower" | "learner"} Role */
/** @typedef {"critical" | "warning" | "working" | "ok"} StatusLevel Also the CSS class that sets the colours. */
/** @typedef {{partitionName: string, partitionId: number, role: Role, health: Health}} Replica */
/** @typedef {{label: string, level: StatusLevel, icon: string}} HostCondition */
/** @typedef {Host & {replicas: Replica[], problems: Problem[], condition: HostCondition}} HostModel */
/** @typedef {Record<Health | "total", number>} HealthCounts */
/** @typedef {{readsPerSecond: number, writesPerSecond: number, maxLagMillis: number}} Load */

/**
 * @typedef {object} ClusterModel
 * @property {Status} status
 * @property {HostModel[]} hosts Sorted with the most severe condition first.
 * @property {HealthCounts} healthCounts Counts the partitions of serving tables only.
 * @property {Load} load
 */

/** @type {StatusLevel[]} */
const LEVELS_BY_SEVERITY = ["critical", "warning", "working", "ok"];
const TABLE_NAME_SUFFIXES = { serving: "", loading: "(next)", previous: "(previous)" };

/** Matches the whitespace or end of text after a word, with any trailing punctuation. */
const WORD_SEPARATOR = /[.,:;]*(?:\s+|$)/;

/**
 * @param {Status} status
 * @returns {ClusterModel}
 */
export function buildClusterModel(status) {
  const replicasByHost = groupReplicasByHost([...status.tables, ...status.versions]);
  const problemsByWord = indexProblemsByWord(status.problems);
  const hosts = status.hosts.map((host) => {
    const replicas = replicasByHost.get(host.id) ?? [];
    const problems = problemsByWord.get(host.id) ?? [];
    return { ...host, replicas, problems, condition: getHostCondition(host, problems) };
  });
  hosts.sort((a, b) => LEVELS_BY_SEVERITY.indexOf(a.condition.level) - LEVELS_BY_SEVERITY.indexOf(b.condition.level));

  const partitions = status.tables.flatMap((table) => table.partitions);
  return { status, hosts, healthCounts: countByHealth(partitions), load: aggregateLoad(status.hosts) };
}

/**
 * @param {Partition[]} partitions
 * @returns {HealthCounts}
 */
export function countByHealth(partitions) {
  const counts = { unavailable: 0, degraded: 0, moving: 0, ok: 0, total: partitions.length };
  for (const { health } of partitions) counts[health] += 1;
  return counts;
}

/**
 * Formats the name as the controller does in problems and events, such as "users(next)".
 * @param {Table} table
 * @returns {string}
 */
export function formatTableName({ name, service }) {
  return name + TABLE_NAME_SUFFIXES[service];
}

/**
 * Returns the hosts that match every whitespace-separated term in `query`, ignoring case. A term matches a substring
 * of a host's attributes, or the full name of a partition that the host has a replica of.
 * @param {HostModel[]} hosts
 * @param {string} query
 * @returns {HostModel[]}
 */
export function filterHosts(hosts, query) {
  const terms = query.toLowerCase().split(/\s+/).filter(Boolean);
  return hosts.filter(({ id, zone, rack, address, state, version, condition, replicas }) => {
    const searchText = [id, zone, rack, address, state, version, condition.label].join(" ").toLowerCase();
    return terms.every(
      (term) => searchText.includes(term) || replicas.some((replica) => replica.partitionName.toLowerCase() === term),
    );
  });
}

/**
 * @param {Table[]} tables
 * @returns {Map<string, Replica[]>}
 */
function groupReplicasByHost(tables) {
  /** @type {Map<string, Replica[]>} */
  const replicasByHost = new Map();
  for (const table of tables) {
    for (const { id: partitionId, master, followers, learners, health } of table.partitions) {
      const partitionName = `${formatTableName(table)}/${partitionId}`;
      /** @type {(hostId: string, role: Role) => void} */
      const addReplica = (hostId, role) =>
        appendToGroup(replicasByHost, hostId, { partitionName, partitionId, role, health });

      if (master) addReplica(master, "master");
      for (const hostId of followers) addReplica(hostId, "follower");
      for (const hostId of learners) {
        if (hostId !== master) addReplica(hostId, "learner");
      }
    }
  }
  return replicasByHost;
}

/**
 * Indexes problems by each word of their messages, for lookup by host id. A live host can still be unhealthy or low
 * on disk space, and only the message identifies the host that such a problem applies to.
 * @param {Problem[]} problems
 * @returns {Map<string, Problem[]>}
 */
function indexProblemsByWord(problems) {
  /** @type {Map<string, Problem[]>} */
  const problemsByWord = new Map();
  for (const problem of problems) {
    const words = new Set(problem.message.split(WORD_SEPARATOR));
    for (const word of words) appendToGroup(problemsByWord, word, problem);
  }
  return problemsByWord;
}

/**
 * @template T
 * @param {Map<string, T[]>} groups
 * @param {string} key
 * @param {T} item
 */
function appendToGroup(groups, key, item) {
  const group = groups.get(key);
  if (group) {
    group.push(item);
  } else {
    groups.set(key, [item]);
  }
}

/**
 * @param {Host} host
 * @param {Problem[]} problems The problems that name `host`.
 * @returns {HostCondition}
 */
function getHostCondition({ state, drained }, problems) {
  if (state === "silent") return { label: "silent", level: "critical", icon: "✕" };
  if (problems.some(({ severity }) => severity !== "working")) {
    return { label: state === "live" ? "see problems" : state, level: "warning", icon: "!" };
  }
  if (drained) return { label: "drained", level: "working", icon: "↓" };
  if (state === "draining") return { label: "draining", level: "working", icon: "↓" };
  if (state === "joining") return { label: "joining", level: "working", icon: "+" };
  return { label: "live", level: "ok", icon: "✓" };
}

/**
 * Excludes silent hosts, because their last reported metrics are stale.
 * @param {Host[]} hosts
 * @returns {Load}
 */
function aggregateLoad(hosts) {
  const load = { readsPerSecond: 0, writesPerSecond: 0, maxLagMillis: 0 };
  for (const host of hosts) {
    if (host.state === "silent") continue;
    load.readsPerSecond += host.reads_per_second;
    load.writesPerSecond += host.writes_per_second;
    load.maxLagMillis = Math.max(load.maxLagMillis, host.lag_millis);
  }
  return load;
}
