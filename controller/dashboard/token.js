// Stores the bearer token in sessionStorage, which limits it to the current tab.

const STORAGE_KEY = "drystone-token";

/** @returns {string | null} */
export function getToken() {
  return sessionStorage.getItem(STORAGE_KEY);
}

/** @param {string} token */
export function setToken(token) {
  sessionStorage.setItem(STORAGE_KEY, token);
}

export function clearToken() {
  sessionStorage.removeItem(STORAGE_KEY);
}
