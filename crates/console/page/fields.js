// The fields of the actions' dialogs, and what their values mean.

import { asContext, networkOf, pathInWords, placeholders } from "./context.js";
import { element } from "./dom.js";
import { moment } from "./format.js";

/**
 * @typedef {Record<string, string | undefined>} Entered The fields that are shown, and not empty.
 * @typedef {[value: string, text: string]} Choice
 */

/**
 * @param {string} label
 * @param {string} name
 * @param {Choice[]} choices
 * @param {string} [chosen]
 */
export function choice(label, name, choices, chosen) {
  const options = choices.map(([value, text]) => new Option(text, value, false, value === chosen));
  return element("label", {}, label, element("select", { name }, ...options));
}

/** @type {(label: string, properties: Partial<HTMLInputElement>) => HTMLLabelElement} */
const input = (label, properties) => element("label", {}, label, element("input", { required: true, ...properties }));

/** @type {(names: string[]) => Choice[]} */
export const plain = (names) => names.map((name) => [name, name]);

/** @type {(names: string[], all?: string) => HTMLElement} */
export const ruleField = (names, all) => choice("Rule", "rule", all ? [["", all], ...plain(names)] : plain(names));

/** @type {(label: string, value: string) => HTMLElement} */
export const amountField = (label, value) =>
  input(label, { name: "amount", type: "number", min: "0", step: "any", value });

export function noteField() {
  const field = input("Note", { name: "note", required: false, placeholder: "Why, for whoever looks next" });
  return Object.assign(field, { className: "wide" });
}

/** @param {string} text What the user has to agree to. */
export const agreement = (text) =>
  element("label", { className: "wide agreement" }, element("input", { type: "checkbox", required: true }), text);

/**
 * A path, of the customer's or of the rules' keys, and its value. That starts as the customer's, and can be changed.
 * @param {import("./context.js").Field[]} fields
 * @param {string[]} templates
 */
export function matchFields(fields, templates) {
  const paths = [...fields, ...templates.flatMap(placeholders)].map(({ path }) => path);
  const choices = new Map(paths.map((path) => [JSON.stringify(path), pathInWords(path)]));
  const pathField = choice("Calls with", "path", [...choices]);
  const select = /** @type {HTMLSelectElement} */ (pathField.control);
  const value = element("input", {
    name: "value",
    required: true,
    spellcheck: false,
    placeholder: "A value, or a CIDR range",
  });
  const fill = () =>
    (value.value = networkOf(fields.find(({ path }) => JSON.stringify(path) === select.value)?.value ?? ""));
  select.addEventListener("input", fill);
  fill();
  return [pathField, element("label", {}, "Equal to, or within", value)];
}

/** @param {Entered} entered */
export const matchOf = ({ path, value }) =>
  path && value ? asContext([{ path: JSON.parse(path), value }]) : undefined;

/**
 * When an effect ends: after any length of time, at any time, or perhaps never.
 * @param {{length?: string, unit?: string, endless?: string}} usual With no length, it starts as endless.
 */
export function endFields({ length, unit = "days", endless }) {
  /** @type {Choice[]} */
  const ways = [
    ["for", "For a time"],
    ["until", "Until a date"],
  ];
  const wayField = choice("Lasts", "way", endless ? [...ways, ["ever", endless]] : ways, length ? "for" : "ever");
  const span = element(
    "fieldset",
    {},
    input("Length", { name: "length", type: "number", min: "0.001", step: "any", value: length ?? "30" }),
    choice("Unit", "unit", plain(["minutes", "hours", "days"]), unit),
  );
  const zone = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const date = element(
    "fieldset",
    {},
    input(`Date and time, in ${zone}`, { name: "until", type: "datetime-local", max: "9999-12-31T23:59" }),
  );
  const way = /** @type {HTMLSelectElement} */ (wayField.control);
  const reveal = () => {
    span.hidden = span.disabled = way.value !== "for";
    date.hidden = date.disabled = way.value !== "until";
  };
  way.addEventListener("input", reveal);
  reveal();
  return [Object.assign(wayField, { className: "first" }), span, date];
}

/** @param {Entered} entered */
export const endOf = ({ length, unit, until }) => ({
  duration: length && `${Number(length)} ${unit}`,
  until: until && new Date(until),
});

/**
 * @param {Entered} entered
 * @param {string} [endless]
 */
export function endInWords({ way, length = "…", unit = "", until }, endless = "until this is lifted") {
  if (way === "for") return `for ${length} ${Number(length) === 1 ? unit.slice(0, -1) : unit}`;
  if (way === "until") return `until ${until ? moment(until) : "…"}`;
  return endless;
}
