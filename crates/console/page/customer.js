// One customer: whether anything stops them, why, until when, and what can be done about it.

import { actionButton, grantNote } from "./actions.js";
import * as api from "./api.js";
import { asContext, fieldInWords, missingFields } from "./context.js";
import * as credits from "./credits.js";
import { cell, clipped, element, find, labelled, note, row, show, strong, update, updateTable } from "./dom.js";
import { amount, counted, moment, sentence } from "./format.js";
import * as history from "./history.js";
import { blocked, quota } from "./keys.js";
import { result, source, times } from "./log.js";
import { lookUp } from "./lookup.js";
import * as overrides from "./overrides.js";
import * as route from "./route.js";
import { hasAlgorithm, name } from "./rules.js";
import { isSeen, verdict } from "./verdict.js";

/**
 * @typedef {import("./lookup.js").Place} Place
 * @typedef {import("./lookup.js").Found} Found
 */

const REASONS = {
  limit: "Over the limit",
  blocked: "Under a block",
  cost: "Costs more than the whole limit",
  banned: "Banned",
};

const details = find("customer-details", HTMLElement);
const more = find("more-fields", HTMLFormElement);

/** @type {import("./context.js").Field[]} Of the customer in view. */
let known = [];

/**
 * @param {Place} place
 * @param {api.Rule[]} rules
 * @param {AbortSignal} signal
 */
export async function refresh(place, rules, signal) {
  const back = find("back", HTMLAnchorElement);
  back.href = route.href({ set: place.set });
  update(back, [`← ${place.set}`]);
  try {
    draw(place.set, await lookUp(place, rules, signal), rules);
  } catch (error) {
    if (!(error instanceof api.Failure) || error.status < 400 || error.status >= 500) throw error;
    const remedy = api.lacksGrant(error) ? [grantNote("use")] : [];
    const why = element("p", {}, strong("Cannot look this up. "), sentence(error));
    show("customer-name", clipped(place.key ?? place.context ?? ""));
    show("verdict", element("div", { className: "banner stacked" }, why, ...remedy));
    show("customer-actions");
    details.hidden = true;
  }
}

/**
 * @param {string} ruleSet
 * @param {Found} found
 * @param {api.Rule[]} rules
 */
function draw(ruleSet, found, rules) {
  const { key, context, fields, usage, denials } = found;
  const title = key === undefined ? fields.map(fieldInWords).join(", ") : key + (found.isCut ? "…" : "");
  show("customer-name", clipped(title));
  show("verdict", ...verdict(found, rules, ruleSet));
  details.hidden = usage.length + fields.length + denials.total === 0;
  show("customer-actions", ...(details.hidden ? [] : buttons({ rule_set: ruleSet, title }, found, rules)));
  const keyOnly = "This key does not say whose it is. For credit, history and all actions, find the customer by a field.";
  show("key-only", ...(usage.length > 0 && !context ? [keyOnly] : []));
  drawMissing(found, rules);

  updateTable(
    "usage",
    usage.map((it) => usageRow(it, rules, { rule_set: ruleSet, title })),
    "No counter was found",
  );
  updateTable(
    "customer-overrides",
    overrides.rows(found.overrides, ruleSet, rules),
    "None on the values that are known",
  );
  updateTable(
    "denials",
    denials.events.map((event) => denialRow(event, ruleSet)),
    "None in the log",
  );
  credits.draw(found, { rule_set: ruleSet, title });
  history.draw(found.history);
}

/**
 * @param {{rule_set: string, title: string}} customer
 * @param {Found} found
 * @param {api.Rule[]} rules
 */
function buttons(customer, found, rules) {
  const { context, fields, usage } = found;
  /** @param {string} algorithm */
  const having = (algorithm) =>
    usage.filter((it) => rules.some((rule) => rule.name === it.rule && hasAlgorithm(rule, algorithm)));
  const [quotas, allocations] = [having("quota"), having("allocation")];
  // A block comes first, then a limit that is reached. Among equals a quota comes last, since a reset gives it away.
  /** @type {((it: api.KeyUsage) => boolean)[]} */
  const signs = [
    (it) => it.blocked_until !== null,
    (it) => it.remaining === 0,
    (it) => it.used > 0,
    (it) => !quotas.includes(it),
  ];
  /** @type {(a: api.KeyUsage, b: api.KeyUsage) => number} */
  const byUrgency = (a, b) => signs.map((has) => Number(has(b)) - Number(has(a))).find(Boolean) ?? 0;
  const counters = usage.filter((it) => !allocations.includes(it)).sort(byUrgency);

  const uncounted = allocations.length > 0 ? "Only its table's rows change an allocation" : "No counter was found";
  const needsCounter = counters.length > 0 ? undefined : uncounted;
  const needsContext = context ? undefined : "Find this customer by a field or a context to do this";
  const needsValue = fields.length > 0 ? undefined : needsContext;
  const needsQuota = quotas.length > 0 ? undefined : "Only a quota takes credit";
  const matching = { ...customer, fields, rules };
  return [
    actionButton("reset", { ...customer, counters }, needsCounter),
    actionButton(
      "credit",
      { ...customer, context, counters: quotas, isUnseen: !isSeen(found) },
      needsContext ?? needsQuota,
    ),
    actionButton("override", matching, needsValue),
    actionButton("exempt", matching, needsValue),
    actionButton("block", { ...customer, context, counters }, needsContext ?? needsCounter),
    actionButton("ban", matching, needsValue),
  ];
}

/**
 * Names the rules that could not be checked, and asks for what their keys need.
 * @param {Found} found
 * @param {api.Rule[]} rules
 */
function drawMissing({ fields, usage, decision }, rules) {
  const unchecked = missingFields(rules, fields).filter(({ rule }) => !usage.some((it) => it.rule === rule));
  const wanted = new Map(
    unchecked.flatMap(({ missing }) => missing).map(({ text, path }) => [JSON.stringify(path), text]),
  );
  known = fields;
  more.hidden = unchecked.length === 0 || fields.length === 0 || decision !== undefined;
  show("unchecked", `Not checked: ${unchecked.map(({ rule }) => rule).join(", ")}. To see them, add:`);
  const inputs = [...wanted].map(([path, text]) =>
    element("input", { name: path, placeholder: text, ariaLabel: text }),
  );
  show("missing-fields", ...inputs);
}

/**
 * @param {api.KeyUsage} usage
 * @param {api.Rule[]} rules
 * @param {{rule_set: string, title: string}} customer
 */
function usageRow(usage, rules, customer) {
  const { limit, used, credit, reset_at, blocked_until, denied, last_denied_at, override } = usage;
  const rule = rules.find(({ name }) => name === usage.rule);
  const title = rule ? name(rule, customer.rule_set) : strong(usage.rule);
  if (override) title.append(overrides.effect(override));
  const description = rule?.description ? [element("p", { className: "note" }, rule.description)] : [];
  const last = last_denied_at === null ? [] : [element("p", { className: "note" }, `last ${moment(last_denied_at)}`)];
  const excess =
    limit !== null && used > limit
      ? [element("p", { className: "note" }, `${amount(used - limit)} over the limit`)]
      : [];
  const unblock = actionButton("unblock", { ...customer, counters: [usage] });
  return row(
    cell("", title, ...description),
    cell("key", route.keyLink(customer.rule_set, usage)),
    blocked_until === null ? quota(usage, rule) : cell("quota", blocked(blocked_until, rule), " ", unblock),
    labelled("Used", "number used", amount(used), ...excess),
    labelled("Credit", `number credit ${credit ? "" : "zero"}`, credit === null ? "–" : amount(credit)),
    labelled("Resets", "number", used === 0 ? "–" : note(reset_at === null ? "never" : moment(reset_at))),
    labelled("Denied", `number ${denied ? "denied" : "zero"}`, counted(denied, "call"), ...last),
  );
}

/**
 * @param {api.LogEvent} event
 * @param {string} ruleSet
 */
const denialRow = (event, ruleSet) =>
  row(
    cell("", source(event, ruleSet)),
    cell("reason", event.reason ? REASONS[event.reason] : ""),
    ...times(event),
    cell("number", ...result(event)),
  );

more.addEventListener("submit", (event) => {
  event.preventDefault();
  const entered = [...new FormData(more)].map(([path, value]) => ({
    path: JSON.parse(path),
    value: String(value).trim(),
  }));
  more.reset();
  route.go({ set: route.current().set, context: asContext([...known, ...entered.filter(({ value }) => value)]) });
});
