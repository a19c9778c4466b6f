// A rule set's rules.

import { actionButton } from "./actions.js";
import { badge, cell, code, element, find, labelled, strong, update, updateTable } from "./dom.js";
import { amount, words } from "./format.js";

/**
 * @typedef {import("./api.js").Rule} Rule
 * @typedef {import("./api.js").Case} Case
 */

/** Parameters in the order in which they read best. Others follow. */
const ORDER = ["limit", "capacity", "burst", "refill rate", "leak rate", "window", "per", "period"];
const DURATIONS = ["window", "per", "interval"];

/** With fewer rules than this, there is nothing to search for. */
const MANY = 8;

export const search = find("rule-search", HTMLInputElement);

/**
 * @param {Rule[]} rules
 * @param {string} ruleSet
 * @param {import("./api.js").Pause[]} pauses
 */
export function draw(rules, ruleSet, pauses) {
  const wanted = search.value.toLowerCase();
  search.hidden = rules.length < MANY && wanted === "";
  const rows = rules
    .filter((rule) => [rule.name, rule.key, rule.description].join(" ").toLowerCase().includes(wanted))
    .map((rule) =>
      element(
        "tr",
        { className: rule.mode === "off" ? "off" : "" },
        cell("", name(rule, ruleSet), ...remarks(rule)),
        cell("key", rule.key),
        cell("policy", ...[rule.policy].flat().map(policy), ...details(rule)),
        ...totals(rule),
      ),
    );
  updateTable("rules", rows, "No rule matches");
  update(find("rule-actions", HTMLElement), [actionButton("pause", { rule_set: ruleSet, rules, pauses })]);
}

/**
 * @param {Rule} rule
 * @param {string} ruleSet
 */
export function name(rule, ruleSet) {
  const shown = element("div", { className: "name" }, strong(rule.name));
  if (rule.rule_set !== ruleSet) shown.append(badge("", `from ${rule.rule_set}`));
  if (rule.mode !== "enforce") shown.append(badge(rule.mode, rule.mode));
  else if (rule.paused) shown.append(badge("shadow", "paused"));
  return shown;
}

/**
 * Whether the rule can deny a call now.
 * @param {Rule | undefined} rule
 */
export const isEnforced = (rule) => rule?.mode === "enforce" && !rule.paused;

/** @param {Rule} rule */
function remarks({ description, stats }) {
  const shown = description ? [element("p", { className: "note" }, description)] : [];
  // Before the first call, every path is unseen.
  if (stats?.unseen?.length && stats.allowed + stats.denied + stats.shadow_denied + stats.skipped > 0) {
    const paths = code(stats.unseen.join(", "));
    shown.push(element("p", { className: "note shadow unseen" }, "No call has had ", paths));
  }
  return shown;
}

/** @param {Rule} rule */
function totals({ mode, stats }) {
  /** @type {(label: string, tone: string, count?: number) => HTMLElement} */
  const total = (label, tone, count = 0) => labelled(label, `number ${count > 0 ? tone : "zero"}`, amount(count));
  return [
    total("Allowed", "", stats?.allowed),
    mode === "shadow"
      ? cell("number shadow", `would deny ${amount(stats?.shadow_denied ?? 0)}`)
      : total("Denied", "denied", stats?.denied),
    total("Skipped", "", stats?.skipped),
    total("Errors", "errors", stats?.errors),
  ];
}

/** @param {Case} written */
const inWords = (written) => Object.fromEntries(Object.entries(written).map(([name, value]) => [words(name), value]));

/** @param {Rule | undefined} rule */
const cases = (rule) => [rule?.policy ?? []].flat().map(inWords);

/** @type {(rule: Rule | undefined, algorithm: string) => boolean} */
export const hasAlgorithm = (rule, algorithm) =>
  cases(rule).some((one) => words(String(one["algorithm"])) === algorithm);

/**
 * SQL gives no limit both where there is none, and where it depends on values that were not given.
 * @param {Rule | undefined} rule
 */
export const mayHaveLimit = (rule) =>
  cases(rule).some(({ algorithm, limit }) => ![algorithm, limit].some((it) => words(String(it)) === "unlimited"));

/**
 * Whether calls may go beyond the limit.
 * @param {Rule} rule
 */
export const hasOverage = (rule) => cases(rule).some(({ overage = 0 }) => Number(overage) !== 0);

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
function details({ cost, conditions, block_for, counts, storage }) {
  const written = Array.isArray(cost) ? cost.map(inWords) : [{ cost, when: undefined }];
  const costs = written.map(({ cost, when }) => ({ cost, when }));
  /** @type {Record<string, string | number | undefined>[]} */
  const lines = [...costs, ...conditions.map((when) => ({ when })), { block_for, counts, storage }];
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
  return element("span", { className: "field" }, `${words(name)} `, code(String(text)));
}
