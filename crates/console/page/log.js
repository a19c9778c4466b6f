// The log: the database's events, and those of the tester's calls that it does not keep.

import * as api from "./api.js";
import { chosenTime } from "./chart.js";
import { badge, cell, clipped, find, labelled, note, row, show, steadyTable } from "./dom.js";
import { amount, moment } from "./format.js";
import { keyLink } from "./route.js";

/** @typedef {import("./api.js").LogEvent} LogEvent */

const PAGE_SIZE = 50;
const TESTED_KEPT = 200;
/** A call is drawn somewhere between two samples, so its bar may lie this far from it. */
const BAR_SLACK_MS = 5000;
const CAPTIONS = {
  all: "Every call",
  denied: "Denials, and the tester's calls",
  none: "The tester's calls only: log_events is none",
};

const table = steadyTable("log");
const search = find("log-search", HTMLInputElement);
const outcome = find("log-result", HTMLSelectElement);
const freeze = find("freeze", HTMLButtonElement);
const newer = find("newer", HTMLButtonElement);
const older = find("older", HTMLButtonElement);

/** @type {Map<string, LogEvent[]>} By rule set, newest first. */
const tested = new Map();
let testedCount = 0;
/** @type {LogEvent[]} The last event of each page before the one in view. */
let passed = [];
/** @type {LogEvent | undefined} */
let last;

/** @param {() => void} onChange */
export function start(onChange) {
  /** @param {LogEvent[]} pages */
  const turn = (pages) => {
    clear();
    passed = pages;
    onChange();
  };
  for (const filter of [search, outcome]) filter.addEventListener("input", () => turn([]));
  newer.addEventListener("click", () => turn(passed.slice(0, -1)));
  older.addEventListener("click", () => last && turn([...passed, last]));
  freeze.addEventListener("click", () => (freeze.ariaPressed = String(freeze.ariaPressed !== "true")));
}

/** @param {string} message Stands in place of the events. */
export function drawMessage(message) {
  if (freeze.ariaPressed !== "true") table.drawMessage(message);
}

/** Makes way for other events. */
export function clear() {
  [passed, last, freeze.ariaPressed] = [[], undefined, "false"];
  drawMessage("Loading");
}

export function clearFilters() {
  search.value = outcome.value = "";
}

/**
 * Keeps the events that the database would have, had it logged everything, less those it did log.
 * @param {string} ruleSet
 * @param {api.Call} call
 */
export function record(ruleSet, { decision, at, log_events }) {
  const { allowed, failed_rule, limit, remaining, reason, rules } = decision;
  const leading = rules.find((rule) =>
    allowed ? !rule.mode && rule.limit === limit && rule.remaining === remaining : rule.name === failed_rule,
  );
  /** @param {api.Verdict | undefined} rule */
  const about = (rule) => ({
    // Below the database's ids, and in order.
    id: Number.MIN_SAFE_INTEGER + testedCount++,
    at,
    first_at: at,
    rule_set: ruleSet,
    reason,
    count: 1,
    rule: rule?.name ?? null,
    key: rule?.key ?? null,
    key_digest: null,
    remaining: rule?.remaining ?? null,
  });
  const wouldBlock = rules.filter((rule) => rule.mode === "shadow" && !rule.allowed);
  const unlogged = [
    ...wouldBlock.map((rule) => ({ ...about(rule), allowed: false, shadow: true })),
    { ...about(leading ?? rules[0]), allowed, shadow: false },
  ].filter((event) => log_events === "none" || (log_events === "denied" && event.allowed));
  tested.set(ruleSet, [...unlogged, ...(tested.get(ruleSet) ?? [])].slice(0, TESTED_KEPT));
}

/**
 * @param {import("./route.js").Route & {set: string}} place
 * @param {api.LogEvents} setting
 * @param {AbortSignal} signal
 */
export async function refresh(place, setting, signal) {
  const time = chosenTime(place);
  const filters = {
    search: search.value.trim() || undefined,
    result: outcome.value || undefined,
    since: time && new Date(time.since - BAR_SLACK_MS),
    until: time && new Date(time.until + BAR_SLACK_MS),
  };
  const { set: rule_set, rule } = place;
  const question = { rule_set, rule, ...filters, after: passed.at(-1), tested: tested.get(rule_set), size: PAGE_SIZE };
  const { events, total, rest } = await api.events(question, signal);
  const none = Object.values(filters).some(Boolean) ? "No event matches" : "Nothing yet: try the tester";
  const rows = events.map((event) => eventRow(event, rule_set));
  if (freeze.ariaPressed === "true" || !table.draw(rows, none)) return;

  last = events.at(-1);
  newer.disabled = passed.length === 0;
  older.disabled = rest === events.length;
  const before = total - rest;
  show("log-position", last ? `${amount(before + 1)}–${amount(before + events.length)} of ${amount(total)}` : "");
  show("log-caption", CAPTIONS[setting] + (time ? ", around the chosen bar" : ""));
}

/**
 * @param {LogEvent} event
 * @param {string} ruleSet
 */
const eventRow = (event, ruleSet) =>
  row(
    cell("key", event.key === null ? "" : keyLink(ruleSet, { ...event, key: event.key })),
    cell("rule", clipped(source(event, ruleSet))),
    ...times(event),
    cell("number remaining", event.rule === null || event.reason === "banned" ? "" : amount(event.remaining)),
    cell("number result", ...result(event)),
  );

/** @param {LogEvent} event */
export const times = ({ first_at, at }) => [
  labelled("First", "time first", moment(first_at)),
  labelled("Last", "time last", moment(at)),
];

/**
 * The rule, and the rule set that was called if that is another.
 * @param {LogEvent} event
 * @param {string} ruleSet
 */
export const source = ({ rule, rule_set }, ruleSet) => `${rule ?? ""}${rule_set === ruleSet ? "" : ` via ${rule_set}`}`;

/** @param {LogEvent} event */
export function result({ allowed, shadow, reason, count }) {
  const repeats = count > 1 ? [note(`${amount(count)}× `)] : [];
  if (allowed) return [...repeats, badge("allowed", "Allowed")];
  if (shadow) return [...repeats, badge("shadow", "Would deny")];
  const denial = reason === "blocked" ? "Blocked" : reason === "banned" ? "Banned" : "Denied";
  return [...repeats, badge("denied", denial)];
}
