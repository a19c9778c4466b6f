// The busiest keys, with what each has left.

import { badge, cell, clipped, element, labelled, note, row, steadyTable } from "./dom.js";
import { amount, moment, wait } from "./format.js";
import { keyLink } from "./route.js";
import { isEnforced, mayHaveLimit } from "./rules.js";

/**
 * @typedef {import("./api.js").Usage} Usage
 * @typedef {import("./api.js").Rule} Rule
 */

const table = steadyTable("keys");

export const { drawMessage } = table;

/**
 * @param {{keys: Usage[], at: string}} busiest
 * @param {string} ruleSet
 * @param {Rule[]} rules
 */
export function draw({ keys, at }, ruleSet, rules) {
  const rows = keys.map((usage) => {
    const rule = rules.find(({ name }) => name === usage.rule);
    const { blocked_until, reset_at, denied } = usage;
    return row(
      cell("key", keyLink(ruleSet, usage)),
      cell("rule", clipped(usage.rule)),
      blocked_until === null ? quota(usage, rule) : cell("quota", blocked(blocked_until, rule)),
      labelled("Denied", `number refused ${denied ? "denied" : "zero"}`, amount(denied)),
      labelled("Resets in", "number", reset_at === null ? "never" : wait(reset_at, at)),
    );
  });
  table.draw(rows, "No key is using its allowance");
}

/**
 * @param {string} until
 * @param {Rule | undefined} rule
 */
export const blocked = (until, rule) =>
  isEnforced(rule)
    ? badge("denied", `Blocked until ${moment(until)}`)
    : badge("shadow", `Would block until ${moment(until)}`);

/**
 * @param {Usage} usage
 * @param {Rule | undefined} rule
 */
export function quota({ limit, remaining }, rule) {
  if (limit === null && mayHaveLimit(rule)) return cell("quota", note("No limit known"));
  const share = limit === null ? 1 : Math.min((remaining ?? 0) / limit, 1) || 0;
  return cell(
    share === 0 ? "quota spent" : "quota",
    element("meter", { value: share, ariaLabel: "Share left" }),
    element("span", { className: "remaining" }, amount(remaining)),
    note(limit === null ? "" : ` of ${amount(limit)}`),
  );
}
