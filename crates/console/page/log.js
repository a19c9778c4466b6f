// The live log: the database's events, and those of the tester's calls that it does not keep.

import { badge, cell, clippedCell, element, find, updateTable } from "./dom.js";
import { amount, clock } from "./format.js";

/** @typedef {import("./api.js").LogEvent} LogEvent */

const ROWS = 100;
const CAPTIONS = {
  all: "Every call",
  denied: "Blocked calls, and all from the tester",
  none: "The tester's calls only: log_events is none",
};

/** @type {Map<string, LogEvent[]>} By rule set, newest first. */
const tested = new Map();

const pause = find("pause", HTMLButtonElement);
let paused = false;
pause.addEventListener("click", () => {
  paused = !paused;
  pause.textContent = paused ? "Resume" : "Pause";
});

/**
 * Keeps the events that the database would have, had it logged everything, less those it did log.
 * @param {string} ruleSet
 * @param {import("./api.js").Call} call
 */
export function record(ruleSet, { decision, at, log_events }) {
  const { allowed, failed_rule, limit, remaining, rules } = decision;
  const leading = rules.find((rule) =>
    allowed
      ? !rule.mode && rule.limit === limit && rule.remaining === remaining
      : rule.name === failed_rule,
  );
  /** @param {import("./api.js").Verdict | undefined} rule */
  const about = (rule) => ({
    at,
    rule: rule?.name ?? null,
    key: rule?.key ?? null,
    remaining: rule?.remaining ?? null,
  });
  const wouldBlock = rules.filter((rule) => rule.mode === "shadow" && !rule.allowed);
  const unlogged = [
    ...wouldBlock.map((rule) => ({ ...about(rule), allowed: false, shadow: true })),
    { ...about(leading ?? rules[0]), allowed, shadow: false },
  ].filter((event) => log_events === "none" || (log_events === "denied" && event.allowed));
  tested.set(ruleSet, [...unlogged, ...(tested.get(ruleSet) ?? [])].slice(0, ROWS));
}

/**
 * @param {LogEvent[]} events
 * @param {import("./api.js").Scope} scope
 * @param {import("./api.js").LogEvents} setting
 */
export function draw(events, scope, setting) {
  if (paused) return;
  const own = (tested.get(scope.rule_set) ?? []).filter((e) => e.rule === (scope.rule ?? e.rule));
  const rows = [...events, ...own]
    .sort((a, b) => microseconds(b.at) - microseconds(a.at))
    .slice(0, ROWS)
    .map((event) =>
      element(
        "tr",
        {},
        cell("time", clock(event.at)),
        clippedCell("key", event.key ?? ""),
        clippedCell("rule", event.rule ?? ""),
        cell("number remaining", amount(event.remaining)),
        cell("number", result(event)),
      ),
    );
  updateTable(find("log", HTMLTableSectionElement), rows, "Nothing yet: try the tester");
  find("log-caption", HTMLElement).textContent = CAPTIONS[setting];
}

/**
 * `Date` alone stops at milliseconds, and a burst is faster.
 * @param {string} instant
 */
function microseconds(instant) {
  const fraction = Number(/\.\d+/.exec(instant)?.[0] ?? 0);
  return (Math.floor(Date.parse(instant) / 1000) + fraction) * 1e6;
}

/** @param {LogEvent} event */
function result({ allowed, shadow }) {
  if (allowed) return badge("allowed", "Allowed");
  return shadow ? badge("shadow", "Would block") : badge("blocked", "Blocked");
}
