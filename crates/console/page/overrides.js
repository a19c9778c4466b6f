// Overrides: a rule set's, and one customer's.

import { actionButton } from "./actions.js";
import * as api from "./api.js";
import { fieldsOf, matchInWords, placeholders, textsOf } from "./context.js";
import { badge, cell, clipped, find, labelled, row, show, updateTable } from "./dom.js";
import { effectInWords, moment, zoneName } from "./format.js";
import { link } from "./route.js";

const TONES = /** @type {Record<string, string>} */ ({ ban: "denied", exempt: "allowed", scale: "accent" });
/** The query returns one more, to say that there are more. */
const SHOWN = 50;
const NEW = /** @type {const} */ (["override", "exempt", "ban"]);

export const search = find("override-search", HTMLInputElement);

/** @param {string} message Stands in place of the overrides. */
export const drawMessage = (message) => updateTable("overrides", [], message);

/**
 * @param {string} ruleSet
 * @param {api.Rule[]} rules
 * @param {AbortSignal} signal
 */
export async function refresh(ruleSet, rules, signal) {
  const now = new Date();
  const wanted = search.value.trim().replace(/\s+/g, " ").replaceAll("×", "x");
  const reader = { offset: `${-now.getTimezoneOffset()} minutes`, zone: zoneName(now) };
  const found = await api.overrides({ rule_set: ruleSet, search: wanted, ...reader }, signal);
  updateTable("overrides", rows(found.slice(0, SHOWN), ruleSet, rules), wanted ? "No override matches" : "None");
  show("override-actions", ...NEW.map((name) => actionButton(name, { rule_set: ruleSet, rules })));
  search.hidden = found.length === 0 && search.value === "";
  show("more-overrides", ...(found.length > SHOWN ? [`The first ${SHOWN}. Search for others.`] : []));
}

/**
 * @param {api.Override[]} overrides
 * @param {string} ruleSet
 * @param {api.Rule[]} rules
 */
export const rows = (overrides, ruleSet, rules) =>
  overrides.map((override) => {
    const { rule_set, match, rule, until, note } = override;
    const origin = rule_set === ruleSet ? "" : ` of ${rule_set}`;
    const customer = customerOf(match, rules);
    return row(
      cell("key", customer ? link({ set: ruleSet, ...customer }, matchInWords(match)) : clipped(matchInWords(match))),
      cell("", effect(override)),
      labelled("Rule", "", (rule ?? "all") + origin),
      labelled("Until", "time", until === null ? "no end" : moment(until)),
      cell("note", note ?? ""),
      cell("number", actionButton("lift", { rule_set, override })),
    );
  });

/**
 * Where a key hashes the value, a match has its digest. That leads to a customer only if it is all of a key.
 * @param {string} match
 * @param {api.Rule[]} rules
 */
function customerOf(match, rules) {
  const [field] = fieldsOf(match);
  /** @param {api.Rule} rule */
  const hashes = ({ key }) =>
    placeholders(key).some(({ path, isHashed }) => isHashed && String(path) === String(field?.path));
  if (!field || !rules.some(hashes) || !/^[\da-f]{64}$/.test(field.value)) return { match };
  const rule = rules.find((it) => hashes(it) && placeholders(it.key).length === 1);
  return rule && { rule: rule.name, key: textsOf(rule.key).join(field.value) };
}

/** @param {api.Override} override */
export const effect = (override) => badge(TONES[override.kind] ?? "", effectInWords(override));
