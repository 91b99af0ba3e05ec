// The admin API client. HTTP errors, network errors and timeouts are returned as results, not thrown.

import { getToken } from "./token.js";

const GET_TIMEOUT_SECONDS = 10;
const POST_TIMEOUT_SECONDS = 30;
const MAX_ERROR_BODY_LENGTH = 200;

/**
 * @typedef {object} ApiFailure
 * @property {false} ok
 * @property {number | null} statusCode The HTTP status, or null if no response was received.
 * @property {string} error
 */

/**
 * @template T
 * @typedef {{ok: true, body: T, bodyLength: number} | ApiFailure} ApiResult
 */

/**
 * @template T
 * @param {string} path
 * @returns {Promise<ApiResult<T>>}
 */
export function getJson(path) {
  return sendRequest(path, {}, GET_TIMEOUT_SECONDS);
}

/**
 * @template T
 * @param {string} path
 * @param {object} body
 * @returns {Promise<ApiResult<T>>}
 */
export function postJson(path, body) {
  const headers = { "content-type": "application/json" };
  return sendRequest(path, { method: "POST", headers, body: JSON.stringify(body) }, POST_TIMEOUT_SECONDS);
}

/**
 * @template T
 * @param {string} path
 * @param {RequestInit} options
 * @param {number} timeoutSeconds
 * @returns {Promise<ApiResult<T>>}
 */
async function sendRequest(path, options, timeoutSeconds) {
  const abortController = new AbortController();
  const { signal } = abortController;
  const timeoutId = setTimeout(() => abortController.abort(), timeoutSeconds * 1000);
  try {
    const headers = new Headers(options.headers);
    const token = getToken();
    if (token) headers.set("authorization", `Bearer ${token}`);

    const response = await fetch(path, { ...options, headers, cache: "no-store", signal });
    const bodyText = await response.text();
    return parseResponse(response, bodyText);
  } catch (error) {
    if (signal.aborted) {
      return { ok: false, statusCode: null, error: `request to ${path} timed out after ${timeoutSeconds} s` };
    }
    return { ok: false, statusCode: null, error: error instanceof Error ? error.message : String(error) };
  } finally {
    clearTimeout(timeoutId);
  }
}

/**
 * @template T
 * @param {Response} response
 * @param {string} bodyText
 * @returns {ApiResult<T>}
 */
function parseResponse({ ok, status: statusCode }, bodyText) {
  try {
    const body = JSON.parse(bodyText);
    if (ok) return { ok, body, bodyLength: bodyText.length };
    return { ok, statusCode, error: String(body.error ?? `HTTP ${statusCode}`) };
  } catch {
    // A load balancer with no healthy controller returns its own error page, which is not JSON.
    return { ok: false, statusCode, error: `HTTP ${statusCode}: ${bodyText.slice(0, MAX_ERROR_BODY_LENGTH)}` };
  }
}
