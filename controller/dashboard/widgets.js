// Components that several views share.

/** @import { StatusLevel } from "./cluster.js" */
/** @import { Health } from "./types.js" */
/** @import { Content, VElement, VNode } from "./vdom.js" */
import { formatInteger } from "./format.js";
import { h } from "./vdom.js";

/** @type {Record<StatusLevel, string>} */
export const LEVEL_ICONS = { critical: "✕", warning: "!", working: "→", ok: "✓" };

/** @type {Record<Health, StatusLevel>} */
export const HEALTH_LEVELS = { unavailable: "critical", degraded: "warning", moving: "working", ok: "ok" };

// Each pattern has one capture group, so `split` returns the captured text at the odd indexes.
const CODE_SPAN_PATTERN = /`([^`]+)`/;
const HYPHENATED_WORD_PATTERN = /(?<!\S)(\w+-\S+)/;

/**
 * @param {StatusLevel} level
 * @param {string} label
 * @param {string} [icon]
 * @returns {VElement}
 */
export function renderBadge(level, label, icon = LEVEL_ICONS[level]) {
  return h("span", { class: `badge ${level}` }, h("span", { "aria-hidden": "true" }, icon), label);
}

/**
 * @param {string} action A key of `CLICK_HANDLERS` in main.js.
 * @param {string} label
 * @param {string} [argument] Passed to the click handler.
 * @returns {VElement}
 */
export function renderButton(action, label, argument) {
  return h("button", { type: "button", "data-action": action, "data-argument": argument }, label);
}

/**
 * @param {string} hostId
 * @returns {VElement}
 */
export function renderHostLink(hostId) {
  return h("button", { type: "button", class: "link", "data-action": "show-host", "data-argument": hostId }, hostId);
}

/**
 * Renders a message from the controller, with its backquoted spans as code.
 * @param {string} message
 * @returns {VNode[]}
 */
export function renderMessage(message) {
  const segments = message.split(CODE_SPAN_PATTERN);
  return segments.flatMap((segment, index) => (index % 2 === 1 ? [h("code", {}, segment)] : renderPlainText(segment)));
}

/**
 * Wraps each hyphenated word in a span, because a line could otherwise break after the "i-" of a host id.
 * @param {string} text
 * @returns {VNode[]}
 */
function renderPlainText(text) {
  const segments = text.split(HYPHENATED_WORD_PATTERN);
  return segments.map((segment, index) => (index % 2 === 1 ? h("span", { class: "no-break" }, segment) : segment));
}

/**
 * @param {[name: string, value: Content][]} properties
 * @returns {VElement}
 */
export function renderPropertyList(properties) {
  const items = properties.map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", { class: "property-list" }, items);
}

/**
 * Truncates `items` to `limit` unless the list is expanded. There is a toggle button only if `items` exceeds `limit`.
 * @template T
 * @param {string} listName The list's key in `expandedLists`, and the plural noun in the button's label.
 * @param {T[]} items
 * @param {number} limit
 * @param {Set<string>} expandedLists
 * @returns {{visibleItems: T[], toggleButton: VElement | false}}
 */
export function truncateList(listName, items, limit, expandedLists) {
  const isExpanded = expandedLists.has(listName);
  const label = isExpanded ? `Show fewer ${listName}` : `Show all ${formatInteger(items.length)} ${listName}`;
  const attributes = {
    type: "button",
    class: "link list-toggle",
    "data-action": "toggle-list",
    "data-argument": listName,
  };
  return {
    visibleItems: isExpanded ? items : items.slice(0, limit),
    toggleButton: items.length > limit && h("button", attributes, label),
  };
}
