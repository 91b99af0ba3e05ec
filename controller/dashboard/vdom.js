// The virtual DOM that views return. A string always becomes a text node, so API data cannot inject HTML.

/** @typedef {Record<string, string | number | boolean | undefined>} Attributes */
/** @typedef {{tag: string, key: string | undefined, attributes: Attributes, children: VNode[]}} VElement */
/** @typedef {VElement | string} VNode */
/** @typedef {VNode | false | null | undefined} OptionalVNode A falsy value renders nothing. */
/** @typedef {OptionalVNode | OptionalVNode[]} Content */

/**
 * Flattens `contents` by one level, and removes the falsy values.
 * @param {Content[]} contents
 * @returns {VNode[]}
 */
export function normalizeChildren(contents) {
  return contents.flat().flatMap((child) => (child ? [child] : []));
}

/**
 * Creates a virtual element. The name and signature follow the hyperscript convention, as in Preact and Vue.
 * @param {string} tag
 * @param {Attributes} attributes `key` is not rendered: it identifies the element among its siblings across renders.
 * @param {Content[]} contents
 * @returns {VElement}
 */
export function h(tag, { key, ...attributes }, ...contents) {
  return { tag, key: key?.toString(), attributes, children: normalizeChildren(contents) };
}
