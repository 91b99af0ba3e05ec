/**
 * Returns the element of index.html that has `id`. Throws if it is missing or is not an `expectedType`.
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} expectedType
 * @returns {T}
 */
export function getElement(id, expectedType) {
  const element = document.getElementById(id);
  if (!(element instanceof expectedType)) throw new Error(`index.html has no ${expectedType.name} with id "${id}"`);
  return element;
}
