// Schedules refreshes. The interval grows with the response size, to limit the load that a large cluster's page causes.

const MIN_INTERVAL_MILLIS = 1000;
const MAX_INTERVAL_MILLIS = 10_000;
const HIDDEN_TAB_INTERVAL_MILLIS = 20_000;
const TARGET_BYTES_PER_MILLI = 400;

/**
 * @param {number} responseBytes The total size of the last refresh's responses.
 * @param {boolean} isTabHidden
 * @returns {number}
 */
function getIntervalMillis(responseBytes, isTabHidden) {
  if (isTabHidden) return HIDDEN_TAB_INTERVAL_MILLIS;

  const intervalMillis = responseBytes / TARGET_BYTES_PER_MILLI;
  return Math.min(Math.max(intervalMillis, MIN_INTERVAL_MILLIS), MAX_INTERVAL_MILLIS);
}

/**
 * Calls `refresh` repeatedly, with at most one call in flight.
 * @param {() => Promise<number | null>} refresh Resolves to the size of its responses, or to null to pause polling
 *   until a refresh is requested.
 * @returns {() => void} Requests a refresh, which starts immediately or as soon as the one in flight completes.
 */
export function startPolling(refresh) {
  let isInFlight = false;
  let isRefreshQueued = false;
  let timeoutId = 0;

  async function requestRefresh() {
    clearTimeout(timeoutId);
    if (isInFlight) {
      isRefreshQueued = true;
      return;
    }

    isRefreshQueued = false;
    isInFlight = true;
    /** @type {number | null} */
    let responseBytes = 0;
    try {
      responseBytes = await refresh();
    } finally {
      isInFlight = false;
      if (isRefreshQueued) {
        timeoutId = setTimeout(requestRefresh);
      } else if (responseBytes !== null) {
        timeoutId = setTimeout(requestRefresh, getIntervalMillis(responseBytes, document.hidden));
      }
    }
  }

  document.addEventListener("visibilitychange", () => {
    if (!document.hidden) requestRefresh();
  });
  timeoutId = setTimeout(requestRefresh);
  return requestRefresh;
}
