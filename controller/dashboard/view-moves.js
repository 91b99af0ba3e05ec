// Renders the replica moves and restores.

/** @import { Move } from "./types.js" */
/** @import { Content, VElement } from "./vdom.js" */
import { formatBytes, formatInteger } from "./format.js";
import { h } from "./vdom.js";
import { renderHostLink, truncateList } from "./widgets.js";

const MAX_VISIBLE_MOVES = 6;

/** If more moves than this are waiting, only their count is shown, because the rows would add no information. */
const MAX_LISTED_WAITING_MOVES = 20;

/**
 * @param {Move[]} moves
 * @param {Set<string>} expandedLists
 * @returns {Content}
 */
export function renderMoves(moves, expandedLists) {
  const restoring = moves.filter((move) => move.stage === "restoring");
  const catchingUp = moves.filter((move) => move.stage === "catching-up");
  const waiting = moves.filter((move) => move.stage === "waiting");
  const stageCounts = Object.entries({ restoring, "catching up": catchingUp, waiting })
    .filter(([, stageMoves]) => stageMoves.length > 0)
    .map(([label, stageMoves]) => `${formatInteger(stageMoves.length)} ${label}`);
  const stageSummary = stageCounts.join(" · ") || "None";

  const activeMoves = [...restoring, ...catchingUp];
  const shouldListWaiting = waiting.length <= MAX_LISTED_WAITING_MOVES;
  const listName = shouldListWaiting ? "moves" : "active moves";
  const listedMoves = shouldListWaiting ? [...activeMoves, ...waiting] : activeMoves;
  const { visibleItems, toggleButton } = truncateList(listName, listedMoves, MAX_VISIBLE_MOVES, expandedLists);
  return [
    h("header", {}, h("h2", {}, "Moves and restores"), h("span", { class: "muted" }, stageSummary)),
    visibleItems.length > 0 && renderMoveList(visibleItems),
    toggleButton,
  ];
}

/**
 * @param {Move[]} moves
 * @returns {VElement}
 */
export function renderMoveList(moves) {
  return h("ul", { class: "row-list move-list" }, moves.map(renderMove));
}

/**
 * @param {Move} move
 * @returns {VElement}
 */
function renderMove(move) {
  const partitionName = `${move.table}/${move.partition}`;
  const source = move.from ? renderHostLink(move.from) : "new replica";
  return h(
    "li",
    { key: `${partitionName} ${move.to}` },
    h("strong", {}, partitionName),
    h("span", {}, source, " → ", renderHostLink(move.to)),
    h("span", { class: "move-stage" }, renderProgress(move, partitionName)),
  );
}

/**
 * Renders a progress bar for a restore of known size, and otherwise the name of the stage.
 * @param {Move} move
 * @param {string} partitionName
 * @returns {Content}
 */
function renderProgress({ stage, done_bytes: doneBytes, total_bytes: totalBytes }, partitionName) {
  if (stage !== "restoring" || totalBytes === 0) return stage.replace("-", " ");
  return [
    h("progress", { value: doneBytes, max: totalBytes, "aria-label": `Restoring ${partitionName}` }),
    `${formatBytes(doneBytes)} of ${formatBytes(totalBytes)}`,
  ];
}
