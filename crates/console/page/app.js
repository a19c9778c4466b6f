// Polls the console, and hands what it says to each part of the page.

import * as actions from "./actions.js";
import * as api from "./api.js";
import * as chart from "./chart.js";
import * as customer from "./customer.js";
import { element, find, update } from "./dom.js";
import { sentence } from "./format.js";
import * as header from "./header.js";
import * as keys from "./keys.js";
import * as log from "./log.js";
import * as lookup from "./lookup.js";
import * as notices from "./notices.js";
import * as overrides from "./overrides.js";
import { poll } from "./poll.js";
import * as route from "./route.js";
import * as rules from "./rules.js";
import * as tester from "./tester.js";

/** Finding the busiest keys reads a rule set's counters. Resting so many times as long bounds the load. */
const KEYS_REST = 4;

const filter = find("rule-filter", HTMLSelectElement);

/** @type {route.Route} */
let place = {};
/** @type {api.Overview | undefined} Of the rule set in `place`. */
let overview;
/** @type {api.Rights | undefined} Asked for once, since a refusal goes into the server's log. */
let rights;
let failing = false;

/** @param {AbortSignal} signal */
async function refresh(signal) {
  const { set } = place;
  const next = await api.overview(set ?? "", signal);
  if (set === undefined && next.rule_sets.length > 0) return route.change({ set: next.rule_sets[0] });
  if (next.rules.length > 0 && !rights) {
    const asked = await api.rights(set);
    signal.throwIfAborted();
    rights = asked;
    actions.setRights(rights);
  }
  const wasAway = failing || !overview?.rules.length;
  [overview, failing] = [next, false];
  header.draw(overview, set);
  notices.draw(overview, set);
  if (set === undefined || overview.rules.length === 0) {
    notices.drawMissing(set);
    showView("missing");
  } else if (route.isCustomer(place)) {
    await customer.refresh({ ...place, set }, overview.rules, signal);
    showView("customer");
  } else if (place.rule !== undefined && !overview.rules.some(({ name }) => name === place.rule)) {
    route.change({ rule: undefined });
  } else {
    drawDashboard(set, overview);
    await chart.refresh({ ...place, set }, overview.rules, signal);
    showView("dashboard");
    if (wasAway) refreshLists();
  }
}

/**
 * @param {string} ruleSet
 * @param {api.Overview} overview
 */
function drawDashboard(ruleSet, { rules: all, pauses }) {
  const options = all.map(({ name }) => element("option", { value: name }, name));
  update(filter, [element("option", { value: "" }, "All rules"), ...options]);
  if (filter.value !== (place.rule ?? "")) filter.value = place.rule ?? "";
  rules.draw(all, ruleSet, pauses);
  tester.choose(ruleSet, all);
}

/** @param {string | null} view */
function showView(view) {
  for (const part of document.querySelectorAll("main")) part.hidden = part.id !== view;
}

/** @param {unknown} error */
async function fail(error) {
  failing = true;
  const locked = error instanceof api.Failure && error.status === 401;
  const grant = api.lacksGrant(error) ? await api.rights().catch(() => undefined) : undefined;
  notices.drawFailure(error, locked, grant?.grants.observe);
  if (locked || grant) showView(locked ? "sign-in" : "forbidden");
}

/**
 * Polls one of the dashboard's lists, while the dashboard is in view.
 * @param {(place: route.Route & {set: string}, overview: api.Overview, signal: AbortSignal) => Promise<number | void>} task
 * @param {(message: string) => void} drawMessage
 */
const pollList = (task, drawMessage) =>
  poll(
    async (signal) => {
      if (place.set === undefined || !overview?.rules.length || route.isCustomer(place)) return undefined;
      return task({ ...place, set: place.set }, overview, signal);
    },
    (error) => drawMessage(sentence(error)),
  );

const refreshOverview = poll(refresh, fail);
const refreshKeys = pollList(async ({ set, rule }, { rules }, signal) => {
  const busiest = await api.keys({ rule_set: set, ...(rule && { rule }) }, signal);
  keys.draw(busiest, set, rules);
  return KEYS_REST * busiest.seconds * 1000;
}, keys.drawMessage);
const refreshLog = pollList((view, { log_events }, signal) => log.refresh(view, log_events, signal), log.drawMessage);
const refreshOverrides = pollList(
  ({ set }, { rules }, signal) => overrides.refresh(set, rules, signal),
  overrides.drawMessage,
);

function refreshLists() {
  refreshKeys();
  refreshLog();
  refreshOverrides();
}

function refreshAll() {
  refreshOverview();
  refreshLists();
}

/** Nothing of the last place stays on the page, even if the next cannot be loaded. */
function move() {
  const next = route.current();
  if (next.set !== place.set) {
    [overview, rights] = [undefined, undefined];
    rules.search.value = overrides.search.value = "";
    log.clearFilters();
    overrides.drawMessage("Loading");
    notices.clear();
  }
  if (next.set !== place.set || route.isCustomer(next) || route.isCustomer(place)) {
    tester.stop();
    showView(null);
  }
  place = next;
  keys.drawMessage("Loading");
  log.clear();
  lookup.forget();
  header.move(place);
  refreshAll();
}

addEventListener("popstate", move);
addEventListener("focus", () => (rights = undefined));
document.addEventListener("visibilitychange", refreshAll);
filter.addEventListener("change", () => route.change({ rule: filter.value || undefined }));
rules.search.addEventListener("input", () => overview && drawDashboard(place.set ?? "", overview));
overrides.search.addEventListener("input", refreshOverrides);
find("token-form", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  api.setToken(find("token", HTMLInputElement).value.trim());
  refreshAll();
});
log.start(refreshLog);
tester.start({ onCall: log.record, onEnd: refreshAll });
actions.start(refreshAll);
move();
