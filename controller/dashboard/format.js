// Formats numbers, sizes, durations and timestamps for display.

const INTEGER_FORMAT = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const COMPACT_FORMAT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const TIME_FORMAT = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DATE_FORMAT = new Intl.DateTimeFormat("en-GB", {
  weekday: "long",
  day: "numeric",
  month: "long",
  timeZoneName: "short",
});

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const SECONDS_PER_MINUTE = 60;
const SECONDS_PER_HOUR = 3600;
const SECONDS_PER_DAY = 86_400;

/**
 * @param {number} value
 * @returns {string}
 */
export function formatInteger(value) {
  return INTEGER_FORMAT.format(value);
}

/**
 * Formats `rate` as in "5,910" or, from 10,000, "25.5K".
 * @param {number} rate
 * @returns {string}
 */
export function formatRate(rate) {
  return rate < 10_000 ? formatInteger(rate) : COMPACT_FORMAT.format(rate);
}

/**
 * Formats `count` as in "1 host" or "2 hosts".
 * @param {number} count
 * @param {string} singularNoun
 * @returns {string}
 */
export function formatCount(count, singularNoun) {
  const pluralSuffix = count === 1 ? "" : "s";
  return `${formatInteger(count)} ${singularNoun}${pluralSuffix}`;
}

/**
 * @param {number} byteCount
 * @returns {string}
 */
export function formatBytes(byteCount) {
  const exponent = Math.floor(Math.log2(Math.max(byteCount, 1)) / 10);
  const unitIndex = Math.min(exponent, BYTE_UNITS.length - 1);
  const scaledValue = byteCount / 1024 ** unitIndex;
  const fractionDigits = unitIndex > 0 && scaledValue < 10 ? 1 : 0;
  return `${scaledValue.toFixed(fractionDigits)} ${BYTE_UNITS[unitIndex]}`;
}

/**
 * @param {number} seconds
 * @returns {string}
 */
export function formatSeconds(seconds) {
  if (seconds < 2 * SECONDS_PER_MINUTE) return `${Math.floor(seconds)} s`;
  if (seconds < 2 * SECONDS_PER_HOUR) return `${Math.floor(seconds / SECONDS_PER_MINUTE)} min`;
  if (seconds < 2 * SECONDS_PER_DAY) return `${Math.floor(seconds / SECONDS_PER_HOUR)} h`;
  return `${Math.floor(seconds / SECONDS_PER_DAY)} days`;
}

/**
 * @param {number} millis
 * @returns {string}
 */
export function formatMillis(millis) {
  if (millis < 1000) return `${Math.floor(millis)} ms`;
  if (millis < 10_000) return `${(millis / 1000).toFixed(1)} s`;
  return formatSeconds(millis / 1000);
}

/**
 * Formats the time of day in the browser's time zone.
 * @param {number} unixMillis
 * @returns {string}
 */
export function formatTime(unixMillis) {
  return TIME_FORMAT.format(unixMillis);
}

/**
 * Formats the date in the browser's time zone, followed by the zone's name.
 * @param {number} unixMillis
 * @returns {string}
 */
export function formatDate(unixMillis) {
  return DATE_FORMAT.format(unixMillis).replace(" at ", ", ");
}
