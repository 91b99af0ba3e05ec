// The sign-in form, which is shown when the admin API responds with 401.

/** @import { ApiFailure } from "./api.js" */
import { getElement } from "./dom.js";
import { clearToken, getToken, setToken } from "./token.js";

const form = getElement("sign-in", HTMLFormElement);
const tokenInput = getElement("token", HTMLInputElement);
const errorNotice = getElement("sign-in-error", HTMLElement);

/** @param {() => void} listener Called after a submitted token has been stored. */
export function addSignInListener(listener) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setToken(tokenInput.value.trim());
    tokenInput.value = "";
    errorNotice.textContent = "";
    listener();
  });
}

/**
 * Discards any stored token, and prompts for a new one.
 * @param {ApiFailure} failure The 401 response.
 */
export function showSignInForm({ error }) {
  if (getToken()) errorNotice.textContent = `The token was rejected: ${error}`;
  clearToken();

  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  form.hidden = false;
  tokenInput.focus();
}

export function hideSignInForm() {
  form.hidden = true;
}

/** Reloads the page, which discards the data that was fetched with the token and any response in flight. */
export function signOut() {
  clearToken();
  location.reload();
}
