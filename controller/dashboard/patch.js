// Reconciles the DOM with a virtual DOM. Only differences are applied, which preserves focus, selection and scrolling.

/** @import { Attributes, Content, VNode } from "./vdom.js" */
import { normalizeChildren } from "./vdom.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "polyline"]);

/**
 * The key and attributes that each DOM node was last rendered with.
 * @type {WeakMap<Node, {key: string, attributes: Attributes}>}
 */
const renderedNodes = new WeakMap();

/**
 * Updates the children of `container` to match `content`.
 * @param {Element} container
 * @param {Content} content
 */
export function patchContainer(container, content) {
  const selection = getSelection();
  const activeNode = selection?.type === "Range" ? selection.anchorNode : document.activeElement;
  patchChildren(container, normalizeChildren([content]), activeNode);
}

/**
 * @param {Element} parent
 * @param {VNode[]} children
 * @param {Node | null} activeNode The node that has the selection or the focus.
 */
function patchChildren(parent, children, activeNode) {
  const unmatchedNodes = new Map([...parent.childNodes].map((node) => [renderedNodes.get(node)?.key, node]));
  const generateKey = createKeyGenerator();
  const nodes = children.map((child) => {
    const key = generateKey(child);
    const node = unmatchedNodes.get(key) ?? createNode(child);
    unmatchedNodes.delete(key);
    patchNode(node, child, key, activeNode);
    return node;
  });
  for (const node of unmatchedNodes.values()) node.remove();

  // Moving a node clears any focus or selection inside it, so the node that contains `activeNode` is never moved.
  // Its siblings are reordered around it.
  let insertionPoint = parent.firstChild;
  for (const node of nodes) {
    if (node === insertionPoint || node.contains(activeNode)) {
      insertionPoint = node.nextSibling;
    } else {
      parent.insertBefore(node, insertionPoint);
    }
  }
}

/**
 * Returns a function that generates a unique key for each sibling. Siblings with the same tag and `key` attribute are
 * distinguished by their occurrence index.
 * @returns {(vnode: VNode) => string}
 */
function createKeyGenerator() {
  /** @type {Map<string, number>} */
  const occurrenceCounts = new Map();
  return (vnode) => {
    const baseKey = typeof vnode === "string" ? "#text" : `${vnode.tag} ${vnode.key ?? ""}`;
    const occurrenceIndex = occurrenceCounts.get(baseKey) ?? 0;
    occurrenceCounts.set(baseKey, occurrenceIndex + 1);
    return `${occurrenceIndex} ${baseKey}`;
  };
}

/**
 * @param {VNode} vnode
 * @returns {ChildNode}
 */
function createNode(vnode) {
  if (typeof vnode === "string") return document.createTextNode(vnode);
  if (SVG_TAGS.has(vnode.tag)) return document.createElementNS(SVG_NAMESPACE, vnode.tag);
  return document.createElement(vnode.tag);
}

/**
 * @param {Node} node
 * @param {VNode} vnode
 * @param {string} key
 * @param {Node | null} activeNode
 */
function patchNode(node, vnode, key, activeNode) {
  const attributes = typeof vnode === "string" ? {} : vnode.attributes;
  if (typeof vnode === "string") {
    if (node.nodeValue !== vnode) node.nodeValue = vnode;
  } else if (node instanceof Element) {
    const oldAttributes = renderedNodes.get(node)?.attributes ?? {};
    patchAttributes(node, oldAttributes, attributes);
    patchChildren(node, vnode.children, activeNode);
  }
  renderedNodes.set(node, { key, attributes });
}

/**
 * @param {Element} element
 * @param {Attributes} oldAttributes
 * @param {Attributes} newAttributes
 */
function patchAttributes(element, oldAttributes, newAttributes) {
  for (const name of Object.keys({ ...oldAttributes, ...newAttributes })) {
    const value = newAttributes[name];
    if (value === oldAttributes[name]) continue;

    if (value === undefined || value === false) {
      element.removeAttribute(name);
    } else {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
}
