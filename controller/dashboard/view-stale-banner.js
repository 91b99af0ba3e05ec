// Renders the banner that is shown while the status cannot be refreshed.

/** @import { PageState } from "./main.js" */
/** @import { VElement } from "./vdom.js" */
import { formatSeconds, formatTime } from "./format.js";
import { h } from "./vdom.js";

/**
 * @param {PageState} state
 * @param {number} now In Unix milliseconds.
 * @returns {VElement | null}
 */
export function renderStaleBanner({ cluster, updatedAt, failure }, now) {
  if (!failure || failure.statusCode === 401) return null;

  // The age is hidden from screen readers, which would otherwise announce the whole alert each time it changes.
  const age = h("span", { "aria-hidden": "true" }, `, ${formatSeconds((now - updatedAt) / 1000)} ago`);
  return h(
    "div",
    {},
    h("strong", {}, cluster ? "Controller unavailable. This page is stale." : "Controller unavailable."),
    h("p", {}, h("code", {}, failure.error), cluster && [` Last updated at ${formatTime(updatedAt)}`, age, "."]),
    h(
      "p",
      {},
      "Without a controller, hosts keep serving but cannot fail over, so do not restart agents. ",
      "Check your connection, the controllers and ZooKeeper.",
    ),
  );
}
