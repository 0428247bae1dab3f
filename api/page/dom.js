// Builds and updates the document. Text only ever becomes text nodes and attribute values, never markup.

/** @typedef {Record<string, string | number | boolean | null | undefined>} Attributes */

/** Characters that would reorder or hide the text around them. */
const UNRULY = /[\p{Cc}\u200e\u200f\u2028-\u202e\u2066-\u2069]/gu;

/** @param {string} text */
const inert = (text) => text.replace(UNRULY, (character) => `\\u{${character.charCodeAt(0).toString(16)}}`);

/** @template {Element} E @param {E} element @param {Attributes} attributes @param {Child[]} children */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : String(value));
    }
  }
  /** @param {Child} child */
  const append = (child) => {
    if (Array.isArray(child)) child.forEach(append);
    else if (child) element.append(typeof child === "string" ? inert(child) : child);
  };
  append(children);
  return element;
}

/** @param {string} selector A tag and its classes, as in `div.card.wide`. @param {Attributes} attributes @param {...Child} children */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return fill(document.createElement(tag), { class: classes.join(" ") || null, ...attributes }, children);
}

/** @param {string} selector @param {Attributes} attributes @param {...Child} children */
export function svg(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  return fill(element, { class: classes.join(" ") || null, ...attributes }, children);
}

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * Makes `shown`'s children like `wanted`'s in place, so that a refresh keeps focus, scrolling and what is open.
 * @param {Node} shown @param {Node} wanted
 */
export function update(shown, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, place) => {
    const old = shown.childNodes[place];
    if (!old) shown.appendChild(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (old instanceof Element && child instanceof Element) updateElement(old, child);
    else if (old.nodeValue !== child.nodeValue) old.nodeValue = child.nodeValue;
  });
  while (shown.childNodes.length > children.length) shown.lastChild?.remove();
}

/** @param {Element} shown @param {Element} wanted */
function updateElement(shown, wanted) {
  const choice = wanted instanceof HTMLSelectElement ? wanted.value : null;
  if (shown instanceof HTMLInputElement && wanted instanceof HTMLInputElement) {
    const isBeingTyped = shown.closest("details[open]") || shown.value.trim() === wanted.value;
    if (!isBeingTyped) shown.value = wanted.value;
  }
  const staysOpen = shown.className === wanted.className;
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && !(name === "open" && staysOpen)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    // A field's `value` attribute also changes what it shows, until someone has finished typing.
    if (name === "value" && shown instanceof HTMLInputElement) continue;
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  update(shown, wanted);
  if (shown instanceof HTMLSelectElement && choice !== null && shown.value !== choice) shown.value = choice;
}
