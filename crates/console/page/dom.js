// Builds the page from nodes. Nothing parses HTML, so a key is text whatever it contains.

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
 */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * Replaces only the children that differ, so that a refresh keeps the focus and selected text.
 * @param {Element} parent
 * @param {Element[]} children
 */
export function update(parent, children) {
  children.forEach((child, index) => {
    const old = parent.children.item(index);
    if (!old) parent.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (parent.children.length > children.length) parent.lastElementChild?.remove();
}

/**
 * @param {HTMLTableSectionElement} body
 * @param {HTMLTableRowElement[]} rows
 * @param {string} otherwise Shown if there are no rows.
 */
export function updateTable(body, rows, otherwise) {
  const colSpan = body.closest("table")?.tHead?.rows[0]?.cells.length ?? 1;
  const empty = element("tr", {}, element("td", { className: "empty", colSpan }, otherwise));
  update(body, rows.length > 0 ? rows : [empty]);
}

/**
 * @param {string} className
 * @param {Child[]} children
 */
export const cell = (className, ...children) => element("td", { className }, ...children);

/**
 * A cell cut to one line, with the whole text as its tooltip.
 * @param {string} className
 * @param {string} text
 */
export const clippedCell = (className, text) =>
  element("td", { className: `${className} clipped`, title: text }, text);

/**
 * @param {string} kind
 * @param {string} text
 */
export const badge = (kind, text) => element("span", { className: `badge ${kind}` }, text);
