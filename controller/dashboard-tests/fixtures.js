// Generates response bodies for `GET /v1/status` and `GET /v1/events`.

const GIB = 2 ** 30;
const ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"];
const REPLICA_COUNT = 3;

function createArray(length, createItem) {
  return Array.from({ length }, (_, index) => createItem(index));
}

/** Returns a deterministic id in the format of an EC2 instance id. */
function getHostId(index) {
  const hash = BigInt.asUintN(64, BigInt(index + 1) * 0x9e3779b97f4a7c15n);
  return `i-0${hash.toString(16).padStart(16, "0")}`;
}

function createHost(index) {
  return {
    id: getHostId(index),
    zone: ZONES[index % ZONES.length],
    rack: null,
    address: `10.0.${index >> 8}.${index & 255}:7379`,
    state: "live",
    drained: false,
    version: "0.1.0",
    data_bytes: (40 + (index % 7)) * GIB,
    free_bytes: 300 * GIB,
    clients: 24,
    reads_per_second: 8200 + 310 * (index % 5),
    writes_per_second: 1900 + 70 * (index % 4),
    lag_millis: 2 + (index % 3),
  };
}

function createMove({ partition, from = null, to, stage = "waiting" }) {
  return { table: "default", partition, from, to, stage, done_bytes: 0, total_bytes: 0 };
}

function createHealthyStatus(hostCount = 3, partitionCount = 16) {
  const hosts = createArray(hostCount, createHost);
  const partitions = createArray(partitionCount, (id) => {
    const [master, ...followers] = createArray(REPLICA_COUNT, (offset) => hosts[(id + offset) % hostCount].id);
    return { id, epoch: 1, master, followers, learners: [], health: "ok" };
  });
  const table = {
    id: 0,
    name: "default",
    kind: "replicated",
    service: "serving",
    replicas: REPLICA_COUNT,
    durability: "sync",
    partitions,
  };
  return {
    cluster: "b9dc561cce3fdfeb",
    controller: "127.0.0.1:7380",
    summary: "No problems.",
    problems: [],
    maintenance: false,
    maintenance_by_hand: false,
    signals: { backup_age_seconds: 12 },
    group: { name: "store-prod", desired: hostCount, in_service: hostCount, hooks: [] },
    hosts,
    tables: [table],
    versions: [],
    moves: [],
    backups: "s3://my-bucket/prod",
  };
}

/**
 * Returns a status in which the first host is low on disk space, the second is silent, and an additional host is
 * restoring the silent host's replicas. Partition 1 is unavailable.
 */
function createDegradedStatus(hostCount = 3, partitionCount = 16) {
  const status = createHealthyStatus(hostCount, partitionCount);
  const [lowDiskHost, silentHost] = status.hosts;
  silentHost.state = "silent";

  const newHost = {
    ...createHost(hostCount),
    zone: silentHost.zone,
    state: "joining",
    reads_per_second: 0,
    writes_per_second: 0,
  };
  status.hosts.push(newHost);
  status.group.in_service -= 1;
  status.group.hooks = [
    { instance: newHost.id, hook: "launch" },
    { instance: silentHost.id, hook: "termination" },
  ];

  const affectedPartitions = status.tables[0].partitions.filter(
    ({ master, followers }) => master === silentHost.id || followers.includes(silentHost.id),
  );
  for (const [index, partition] of affectedPartitions.entries()) {
    const isUnavailable = partition.id === 1;
    partition.followers = partition.followers.filter((hostId) => hostId !== silentHost.id);
    if (partition.master === silentHost.id && !isUnavailable) partition.master = partition.followers.shift();
    partition.learners = [newHost.id];
    partition.health = isUnavailable ? "unavailable" : "degraded";

    const stage = ["restoring", "restoring", "catching-up"][index] ?? "waiting";
    const move = createMove({ partition: partition.id, to: newHost.id, stage });
    if (stage === "restoring") {
      move.done_bytes = (1 + index) * GIB;
      move.total_bytes = 2.6 * GIB;
    }
    status.moves.push(move);
  }

  status.summary = "1 critical problem. Action required.";
  status.problems = [
    {
      code: "partition-waiting-for-voters",
      severity: "critical",
      message: `partition default/1: waiting for ${silentHost.id}, without which acknowledged writes may be missing`,
      doing: "The controller promotes no other replica to master, and terminates none of those hosts.",
      next_step:
        "Start a listed host's agent on its own data directory. If all are permanently lost, run `drystone recover`.",
    },
    {
      code: "host-low-on-disk",
      severity: "warning",
      message: `${lowDiskHost.id} is low on disk space, and is assigned no new replicas`,
      doing: "It keeps serving its current replicas.",
      next_step: "Add disk space, or add hosts with `drystone scale`.",
    },
    {
      code: "partition-under-replicated",
      severity: "working",
      message: `${status.moves.length - 1} partitions are missing a replica, because ${silentHost.id} is silent`,
      doing: `The replicas are being restored on ${newHost.id} from backups.`,
      next_step: null,
    },
  ];
  return status;
}

/** Returns a degraded status with 1,000 hosts, 10,000 partitions and thousands of queued moves. */
function createLargeStatus() {
  const status = createDegradedStatus(999, 10_000);
  for (const host of status.hosts.slice(900, 912)) host.state = "draining";

  const movingPartitions = status.tables[0].partitions.slice(5000, 8000).filter(({ health }) => health === "ok");
  for (const partition of movingPartitions) {
    const targetHost = status.hosts[10 + ((partition.id + 500) % 800)];
    partition.learners = [targetHost.id];
    partition.health = "moving";
    status.moves.push(createMove({ partition: partition.id, from: partition.master, to: targetHost.id }));
  }
  return status;
}

function createEvents(eventCount = 20) {
  const startTime = Date.UTC(2027, 0, 4, 3, 10);
  return createArray(eventCount, (index) => ({
    time: new Date(startTime + 7000 * index).toISOString(),
    message: `partition default/${index} has a new master, ${getHostId(index % 3)}, for balance`,
  }));
}

module.exports = { createDegradedStatus, createEvents, createHealthyStatus, createLargeStatus };
