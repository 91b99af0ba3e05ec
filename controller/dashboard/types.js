// The admin API's response types. Only the type checker reads this file: the page does not load it.

/**
 * @typedef {object} Status
 * @property {string} cluster
 * @property {string | null} controller
 * @property {string} summary
 * @property {Problem[]} problems
 * @property {boolean} maintenance
 * @property {boolean} maintenance_by_hand
 * @property {{backup_age_seconds: number}} signals
 * @property {Group | null} group
 * @property {Host[]} hosts
 * @property {Table[]} tables
 * @property {Table[]} versions
 * @property {Move[]} moves
 * @property {string | null} backups
 */

/**
 * @typedef {object} Problem
 * @property {string} code A stable kebab-case identifier for the kind of problem.
 * @property {"critical" | "warning" | "working"} severity
 * @property {string} message
 * @property {string} doing The cluster's automatic response to the problem.
 * @property {string | null} next_step What the operator should do, or null if no action is required.
 */

/**
 * @typedef {object} Group
 * @property {string} name
 * @property {number} desired
 * @property {number} in_service
 * @property {{instance: string, hook: "launch" | "termination"}[]} hooks
 */

/**
 * @typedef {object} Host
 * @property {string} id
 * @property {string} zone
 * @property {string | null} rack
 * @property {string} address
 * @property {"joining" | "live" | "draining" | "silent"} state
 * @property {boolean} drained
 * @property {string} version
 * @property {number} data_bytes
 * @property {number} free_bytes
 * @property {number} clients
 * @property {number} reads_per_second
 * @property {number} writes_per_second
 * @property {number} lag_millis
 */

/**
 * @typedef {object} Table
 * @property {number} id
 * @property {string} name
 * @property {string} kind
 * @property {"serving" | "loading" | "previous"} service
 * @property {number} replicas
 * @property {string} durability
 * @property {Partition[]} partitions
 */

/**
 * @typedef {object} Partition
 * @property {number} id
 * @property {string | null} master
 * @property {string[]} followers
 * @property {string[]} learners
 * @property {Health} health
 */

/**
 * @typedef {object} Move
 * @property {string} table
 * @property {number} partition
 * @property {string} to
 * @property {string | null} from
 * @property {"waiting" | "restoring" | "catching-up"} stage
 * @property {number} done_bytes
 * @property {number} total_bytes
 */

/** @typedef {"ok" | "moving" | "degraded" | "unavailable"} Health */
/** @typedef {{time: string, message: string}} ControllerEvent */

export {};
