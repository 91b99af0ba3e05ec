// Renders the controller's events, newest first, with a heading for each date.

/** @import { ControllerEvent } from "./types.js" */
/** @import { Content, VElement } from "./vdom.js" */
import { formatDate, formatTime } from "./format.js";
import { h } from "./vdom.js";
import { renderMessage, truncateList } from "./widgets.js";

const MAX_VISIBLE_EVENTS = 10;

/**
 * @param {ControllerEvent[]} events Sorted with the oldest first.
 * @param {string | null} fetchError Set if the latest request for the events failed.
 * @param {Set<string>} expandedLists
 * @returns {Content}
 */
export function renderTimeline(events, fetchError, expandedLists) {
  const { visibleItems, toggleButton } = truncateList("events", events.toReversed(), MAX_VISIBLE_EVENTS, expandedLists);
  const rows = [];
  let previousDate = null;
  for (const event of visibleItems) {
    const date = formatDate(Date.parse(event.time));
    if (date !== previousDate) rows.push(h("li", { key: date, class: "date-heading" }, date));
    rows.push(renderEvent(event));
    previousDate = date;
  }

  const caption = events.length > 0 ? "Newest first" : "Empty";
  return [
    h("header", {}, h("h2", {}, "Timeline"), h("span", { class: "muted" }, caption)),
    fetchError && h("p", { class: "notice warning" }, `The timeline is stale: ${fetchError}`),
    events.length > 0 && h("ol", { class: "event-list" }, rows),
    toggleButton,
  ];
}

/**
 * @param {ControllerEvent} event
 * @returns {VElement}
 */
function renderEvent({ time, message }) {
  return h(
    "li",
    { key: `${time} ${message}` },
    h("time", { datetime: time, title: time }, formatTime(Date.parse(time))),
    h("p", {}, renderMessage(message)),
  );
}
