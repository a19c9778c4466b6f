// Whether anything stops a customer. Only a whole context gives a decision; otherwise this says what was checked.

import { isRange, matchInWords, missingFields, placeholders } from "./context.js";
import { element, strong } from "./dom.js";
import { amount, duration, moment, sentence, wait } from "./format.js";
import { hasAlgorithm, hasOverage, isEnforced, mayHaveLimit } from "./rules.js";

/**
 * @typedef {import("./api.js").Rule} Rule
 * @typedef {import("./api.js").KeyUsage} KeyUsage
 * @typedef {import("./lookup.js").Found} Found
 */

/** @type {(tone: string, headline: string, ...details: string[]) => HTMLElement} */
const banner = (tone, headline, ...details) =>
  element("div", { className: `banner ${tone}` }, element("p", {}, strong(headline), ` ${details.join(" ")}`));

/** @type {(instant: string, now: string) => string} */
const time = (instant, now) => `${moment(instant)}, in ${wait(instant, now)}`;

/**
 * Whether anything shows that this customer has ever called.
 * @param {Found} found
 */
export const isSeen = ({ usage, credits, history, denials }) =>
  history.length + denials.total > 0 ||
  usage.some((it) => it.used > 0 || it.denied > 0) ||
  credits.some((it) => it.id === null || (!it.has_ended && it.remaining < it.amount));

/**
 * @param {Found} found
 * @param {Rule[]} rules
 * @param {string} ruleSet
 */
export function verdict(found, rules, ruleSet) {
  const { decision, usage } = found;
  const stops = decision ? [decided(decision)] : [...bans(found, ruleSet), ...limits(found, rules)];
  if (usage.length === 0) return [...stops, ...(decision ? [] : [uncounted(found, rules)])];
  const undecided = found.refusal ? [banner("", "This context gets no decision.", sentence(found.refusal))] : [];
  if (!isSeen(found)) {
    const why = "Nothing is counted for this customer, and no denial is logged. Check the spelling.";
    return [
      banner("shadow", "No calls seen.", why, "One who has been idle for a while can look the same."),
      ...stops,
      ...undecided,
    ];
  }
  return [...(stops.length > 0 ? stops : [unstopped(found, rules)]), ...undecided];
}

/** @param {import("./api.js").Decision} decision */
function decided({ allowed, failed_rule, reason, limit, remaining, retry_after }) {
  if (allowed) {
    const left = limit === null ? "No limit applies." : `It would leave ${amount(remaining)} of ${amount(limit)}.`;
    return banner("allowed", "A call with this context would be allowed.", left);
  }
  const cause = reason === "banned" ? "banned" : `${reason === "blocked" ? "blocked" : "denied"} by ${failed_rule}`;
  const retry = retry_after === null ? "Waiting will not help." : `It can pass in ${duration(retry_after)}.`;
  return banner("denied", `A call with this context would be ${cause}.`, retry);
}

/**
 * @param {Found} found
 * @param {string} ruleSet
 */
function bans({ at, context, usage, overrides }, ruleSet) {
  const hasExemption = overrides.some(({ kind }) => kind === "exempt");
  return overrides
    .filter(({ kind }) => kind === "ban")
    .map(({ rule_set, match, until, note }) => {
      const isInForce = context
        ? usage.some((it) => it.override?.kind === "ban")
        : rule_set === ruleSet && !hasExemption;
      const end = until === null ? "the ban is lifted" : time(until, at);
      const remark = note ? `Note: ${note}` : "";
      if (isInForce)
        return banner("denied", `Banned until ${end}.`, `Every call with ${matchInWords(match)} is denied.`, remark);
      const unless = "It yields to an exemption of a narrower range, and applies only where its rule set is enforced.";
      return banner("shadow", `A ban on ${matchInWords(match)} may apply until ${end}.`, unless, remark);
    });
}

/**
 * @param {Found} found
 * @param {Rule[]} rules
 */
function limits({ at, context, usage, shared, overrides }, rules) {
  /** @param {KeyUsage} counter */
  const isExempt = ({ rule, override }) =>
    context && override
      ? override.kind === "exempt"
      : overrides.some((it) => it.kind === "exempt" && rule === (it.rule ?? rule));
  const counters = [...usage, ...shared.filter((it) => !usage.some(({ rule }) => rule === it.rule))];
  return counters.flatMap((counter) => {
    const rule = rules.find(({ name }) => name === counter.rule);
    return rule && isEnforced(rule) && !isExempt(counter) ? limit(counter, rule, at) : [];
  });
}

/**
 * @param {KeyUsage} counter
 * @param {Rule} rule
 * @param {string} now
 */
function limit({ blocked_until, limit, used, remaining, reset_at, last_denied_at }, rule, now) {
  const spent = limit === null ? "" : `${amount(used)} of ${amount(limit)} used.`;
  const sharing = placeholders(rule.key).length === 0 ? "All callers share it." : "";
  const condition =
    rule.conditions.length > 0 ? `It applies only to calls where ${rule.conditions.join(", and ")}.` : "";
  const tone = condition ? "shadow" : "denied";
  if (blocked_until !== null) {
    return [banner(tone, `Blocked by ${rule.name} until ${time(blocked_until, now)}.`, spent, sharing, condition)];
  }
  if (remaining === null || remaining > 0) return [];
  if (hasOverage(rule)) {
    const soft = "Further calls are overage, and pass as far as the rule allows that.";
    const past = last_denied_at === null ? "" : `It last denied one ${wait(now, last_denied_at)} ago.`;
    return [banner("shadow", `Out of allowance and credit in ${rule.name}.`, spent, soft, past, sharing, condition)];
  }
  let end = reset_at === null ? "It does not renew." : `All of it is back at ${time(reset_at, now)}.`;
  if (hasAlgorithm(rule, "allocation")) end = "No row can be added until one is deleted, or the limit is raised.";
  return [banner(tone, `At the limit of ${rule.name}.`, spent, limit === 0 ? "" : end, sharing, condition)];
}

/**
 * @param {Found} found
 * @param {Rule[]} rules
 */
function unstopped({ at, usage, shared }, rules) {
  const denying = [...usage, ...shared].flatMap(({ rule, last_denied_at }) =>
    last_denied_at ? [{ rule, last_denied_at }] : [],
  );
  const [last] = denying.sort((a, b) => Date.parse(b.last_denied_at) - Date.parse(a.last_denied_at));
  const past = last ? `${last.rule} last denied a call ${wait(at, last.last_denied_at)} ago.` : "";
  const unchecked = rules
    .filter((rule) => mayHaveLimit(rule) && usage.some((it) => it.rule === rule.name && it.limit === null))
    .map(({ name }) => `No limit is known for them in ${name}.`);
  const unknown =
    "A call can still be denied for its cost, or for another of its values. A whole context gets the real decision.";
  return banner("", "Nothing that was checked stops this customer.", past, ...unchecked, unknown);
}

/**
 * Why no rule has a counter to show.
 * @param {Found} found
 * @param {Rule[]} rules
 */
function uncounted({ key, isCut, fields, refusal }, rules) {
  if (isCut) {
    const why = "The log keeps only its start, and it has no live counter. Its denials are below.";
    return banner("", "This key is too long to look up.", why, "For the rest, find the customer by a field.");
  }
  if (fields.some(isRange))
    return banner("", "This is a range of addresses.", "Its overrides are below. For usage, find one address.");
  if (key !== undefined)
    return banner("", "Nothing found.", "No rule has such a key. Type it whole, or find the customer by a field.");
  const needs = missingFields(rules, fields).map(
    ({ rule, missing }) => `${rule} needs ${missing.map(({ text }) => text).join(" and ")}`,
  );
  const isIncomplete =
    needs.length === rules.filter((rule) => placeholders(rule.key).length > 0).length && needs.length > 0;
  if (isIncomplete) return banner("", "More is needed to find their counters.", `The key of ${needs.join("; ")}.`);
  return banner("", "Cannot look this up.", sentence(refusal));
}
