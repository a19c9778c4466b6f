// A rule set's rules.

import { badge, cell, element, find, updateTable } from "./dom.js";
import { amount } from "./format.js";

/**
 * @typedef {import("./api.js").Rule} Rule
 * @typedef {import("./api.js").Case} Case
 */

/** Parameters in the order in which they read best. Others follow. */
const ORDER = ["limit", "capacity", "burst", "refill rate", "leak rate", "window", "per", "period"];
const DURATIONS = ["window", "per", "interval"];

/**
 * The rules that a call meets, in order, with each include replaced by what it stands for.
 * @param {Rule[]} rows Of every rule set.
 * @param {string} ruleSet
 * @returns {Rule[]}
 */
export const expand = (rows, ruleSet) =>
  rows
    .filter((row) => row.rule_set === ruleSet)
    .flatMap((row) => (row.include === undefined ? [row] : expand(rows, row.include)));

/**
 * @param {Rule[]} rules
 * @param {string} ruleSet
 */
export function draw(rules, ruleSet) {
  const rows = rules.map((rule) =>
    element(
      "tr",
      { className: rule.mode === "off" ? "off" : "" },
      cell("name", element("strong", {}, rule.name), ...badges(rule, ruleSet)),
      cell("key", rule.key),
      cell("policy", ...[rule.policy].flat().map(policy), ...details(rule)),
      cell("number passed", amount(rule.allowed)),
      denials(rule),
    ),
  );
  updateTable(find("rules", HTMLTableSectionElement), rows, "No rules");
}

/**
 * @param {Rule} rule
 * @param {string} ruleSet
 */
function badges(rule, ruleSet) {
  const shown = [];
  if (rule.rule_set !== ruleSet) shown.push(badge("", `from ${rule.rule_set}`));
  if (rule.mode === "shadow" || rule.mode === "off") shown.push(badge(rule.mode, rule.mode));
  return shown;
}

/** @param {Rule} rule */
function denials({ mode, denied, shadow_denied }) {
  if (mode === "shadow") return cell("number stopped shadow", `would block ${amount(shadow_denied)}`);
  return cell(`number stopped ${denied > 0 ? "blocked" : ""}`, amount(denied));
}

/**
 * Names are stored as they were written, in any letter case and with any separator.
 * @param {string} name
 */
const words = (name) =>
  name.replace(/([a-z])([A-Z])/g, "$1 $2").replace(/[_-]/g, " ").toLowerCase();

/** @param {Case} written */
const inWords = (written) =>
  Object.fromEntries(Object.entries(written).map(([name, value]) => [words(name), value]));

/** @param {Case} written */
function policy(written) {
  const { algorithm, when, ...parameters } = inWords(written);
  /** @param {string} name */
  const rank = (name) => (ORDER.includes(name) ? ORDER.indexOf(name) : ORDER.length);
  const fields = Object.entries(parameters)
    .sort(([a], [b]) => rank(a) - rank(b))
    .map(([name, value]) => field(name, value));
  if (when !== undefined) fields.push(field("when", when));
  const title = element("span", { className: "algorithm" }, words(String(algorithm)));
  return element("div", {}, title, ...fields);
}

/** @param {Rule} rule */
function details({ cost, when, block_for, counts, storage }) {
  const cases = Array.isArray(cost) ? cost.map(inWords) : [{ cost, when: undefined }];
  const costs = cases.map(({ cost, when }) => ({ cost, when }));
  /** @type {Record<string, string | number | undefined>[]} */
  const lines = [...costs, { when, block_for, counts, storage }];
  return lines
    .map((line) => Object.entries(line).flatMap(([n, v]) => (v === undefined ? [] : field(n, v))))
    .filter((fields) => fields.length > 0)
    .map((fields) => element("div", {}, ...fields));
}

/**
 * @param {string} name
 * @param {string | number} value
 */
function field(name, value) {
  const unit = DURATIONS.includes(name) ? " s" : "";
  const text = typeof value === "number" ? amount(value) + unit : value;
  return element("span", { className: "field" }, `${words(name)} `, element("code", {}, text));
}
