// Builds the page from nodes. Nothing parses HTML, so a key is text whatever it contains.

import { oneLine, shortened } from "./format.js";

/** @typedef {Node | string} Child */

/**
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
export function find(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new TypeError(`#${id} is not a ${type.name}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * An element of a chart.
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 */
export function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  return made;
}

/**
 * Replaces only the nodes that differ, so that a refresh keeps the focus and selected text.
 * A node that is kept takes over the new one's `onclick`. What is drawn this way must have no other listener.
 * @param {Node} parent
 * @param {Child[]} children
 */
export function update(parent, children) {
  children.forEach((child, index) => {
    const node = typeof child === "string" ? new Text(child) : child;
    const old = parent.childNodes[index];
    if (!old) parent.appendChild(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else {
      if (old instanceof HTMLElement && node instanceof HTMLElement) old.onclick = node.onclick;
      update(old, [...node.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild?.remove();
}

/**
 * Fills an element, which is hidden while it has nothing to show.
 * @param {string} id
 * @param {Child[]} children
 */
export function show(id, ...children) {
  const place = find(id, HTMLElement);
  update(place, children);
  place.hidden = children.length === 0;
}

/**
 * @param {string} id Of the table's body.
 * @param {HTMLTableRowElement[]} rows
 * @param {string} otherwise Shown if there are no rows.
 */
export function updateTable(id, rows, otherwise) {
  const body = find(id, HTMLTableSectionElement);
  const colSpan = body.closest("table")?.tHead?.rows[0]?.cells.length ?? 1;
  const empty = element("tr", {}, element("td", { className: "empty", colSpan }, otherwise));
  update(body, rows.length > 0 ? rows : [empty]);
}

/**
 * A table whose rows hold still while the pointer or the keyboard is on them, so that a click hits what was aimed at.
 * @param {string} id Of the table's body.
 */
export function steadyTable(id) {
  const body = find(id, HTMLTableSectionElement);
  let [isPointedAt, hasRows] = [false, false];
  body.addEventListener("pointerenter", () => (isPointedAt = true));
  body.addEventListener("pointerleave", () => (isPointedAt = false));
  /**
   * @param {HTMLTableRowElement[]} rows
   * @param {string} otherwise
   * @returns Whether they were drawn.
   */
  function draw(rows, otherwise) {
    const isHeld = hasRows && (isPointedAt || body.querySelector(":focus-visible") !== null);
    body.closest(".card")?.classList.toggle("held", isHeld);
    if (isHeld) return false;
    hasRows = rows.length > 0;
    updateTable(id, rows, otherwise);
    return true;
  }
  /** @param {string} message Stands in place of the rows. */
  function drawMessage(message) {
    hasRows = false;
    draw([], message);
  }
  return { draw, drawMessage };
}

/**
 * @param {string} className
 * @param {Child[]} children
 */
export const cell = (className, ...children) => element("td", { className }, ...children);

/** @param {Child[]} cells */
export const row = (...cells) => element("tr", {}, ...cells);

/**
 * A cell that names its column on a narrow screen, where tables have no head.
 * @param {string} label
 * @param {string} className
 * @param {Child[]} children
 */
export function labelled(label, className, ...children) {
  const made = cell(className, ...children);
  made.dataset["label"] = label;
  return made;
}

/**
 * A user's text, in one piece and in its own direction. The style sheet cuts what does not fit.
 * @param {string} text
 */
export const clipped = (text) => element("bdi", { className: "clipped", title: shortened(text) }, oneLine(text));

/**
 * @param {string} kind
 * @param {string} text
 */
export const badge = (kind, text) => element("span", { className: `badge ${kind}` }, text);

/** @param {Child[]} children */
export const note = (...children) => element("span", { className: "note" }, ...children);

/** @param {string} text */
export const code = (text) => element("code", {}, text);

/** @param {string} text */
export const strong = (text) => element("strong", {}, text);
