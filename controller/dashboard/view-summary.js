// Renders the status summary and the list of problems.

/** @import { Problem, Status } from "./types.js" */
/** @import { Content, VElement } from "./vdom.js" */
import { h } from "./vdom.js";
import { LEVEL_ICONS, renderBadge, renderMessage, truncateList } from "./widgets.js";

/** Critical problems are always visible, even if there are more than this. */
const MAX_VISIBLE_PROBLEMS = 5;
const SEVERITY_LABELS = { critical: "Critical", warning: "Warning", working: "In progress" };

/**
 * @param {Status} status Its `problems` are sorted with the most severe first.
 * @param {boolean} isStale
 * @param {Set<string>} expandedLists
 * @returns {Content}
 */
export function renderSummary({ summary, problems }, isStale, expandedLists) {
  const level = problems[0]?.severity ?? "ok";
  const criticalCount = problems.filter(({ severity }) => severity === "critical").length;
  const limit = Math.max(MAX_VISIBLE_PROBLEMS, criticalCount);
  const { visibleItems, toggleButton } = truncateList("problems", problems, limit, expandedLists);
  return [
    h(
      "div",
      { class: `summary-banner ${isStale ? "unknown" : level}`, role: "status" },
      h("span", { class: "summary-icon", "aria-hidden": "true" }, isStale ? "?" : LEVEL_ICONS[level]),
      h("h2", {}, isStale && "Last known: ", renderMessage(summary)),
    ),
    problems.length > 0 && renderProblemList(visibleItems),
    toggleButton,
  ];
}

/**
 * @param {Problem[]} problems
 * @returns {VElement}
 */
export function renderProblemList(problems) {
  return h("ul", { class: "problem-list" }, problems.map(renderProblem));
}

/**
 * @param {Problem} problem
 * @returns {VElement}
 */
function renderProblem({ severity, message, doing: response, next_step: nextStep }) {
  // The key omits numbers. Otherwise a changed count would replace the element, and clear the selection of a user who
  // is copying a command from it.
  const key = message.replace(/\b\d+\b/g, "");
  const badge = renderBadge(severity, SEVERITY_LABELS[severity]);
  return h(
    "li",
    { key, class: severity },
    h("div", { class: "problem-message" }, badge, h("p", {}, renderMessage(message))),
    h("div", {}, h("h3", {}, "Automatic response"), h("p", {}, renderMessage(response))),
    h(
      "div",
      { class: nextStep ? "next-step" : "muted" },
      h("h3", {}, "Next step"),
      h("p", {}, renderMessage(nextStep ?? "No action required.")),
    ),
  );
}
