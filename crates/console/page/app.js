// Polls the console, and hands what it says to each part of the page.

import * as api from "./api.js";
import * as chart from "./chart.js";
import { element, find, update } from "./dom.js";
import { amount, bytes, sentence } from "./format.js";
import * as keys from "./keys.js";
import * as log from "./log.js";
import * as rules from "./rules.js";
import * as tester from "./tester.js";

const POLL_MS = 1000;
/** After something the user did, the next poll comes this soon. */
const SOON_MS = 125;
/** Finding the busiest keys reads every counter. Resting so many times as long bounds the load. */
const KEYS_REST = 4;

const filter = find("rule-filter", HTMLSelectElement);
const dashboard = find("dashboard", HTMLElement);

/** @type {api.Overview | undefined} */
let overview;
/** @type {api.Scope | undefined} Replaced when the user chooses another. */
let scope;

/** Chooses what to show: the rule set named in the address, else the first. */
function choose() {
  if (!overview) return;
  const names = [...new Set(overview.rules.map((rule) => rule.rule_set))];
  const wanted = new URLSearchParams(location.hash.slice(1)).get("set");
  const ruleSet = names.find((name) => name === wanted) ?? names[0];
  update(find("rule-sets", HTMLElement), names.map((name) => tab(name, name === ruleSet)));
  find("no-rules", HTMLElement).hidden = ruleSet !== undefined;
  dashboard.hidden = ruleSet === undefined;
  if (ruleSet === undefined) {
    scope = undefined;
    return;
  }

  const all = rules.expand(overview.rules, ruleSet);
  const chosen = all.find(({ name }) => name === filter.value && ruleSet === scope?.rule_set);
  update(filter, [new Option("All rules", ""), ...all.map(({ name }) => new Option(name, name))]);
  if (filter.value !== (chosen?.name ?? "")) filter.value = chosen?.name ?? "";
  if (ruleSet !== scope?.rule_set || chosen?.name !== scope.rule) {
    scope = { rule_set: ruleSet, ...(chosen && { rule: chosen.name }) };
    keys.drawMessage("Loading");
    hurry();
  }
  rules.draw(all, ruleSet);
  chart.draw(chosen ? [chosen] : all);
  tester.choose(ruleSet, all);
}

/**
 * @param {string} name
 * @param {boolean} chosen
 */
function tab(name, chosen) {
  const href = `#${new URLSearchParams({ set: name })}`;
  return element("a", { href, ariaCurrent: String(chosen) }, name);
}

async function refresh() {
  try {
    overview = await api.overview();
    const { database, memory, log_events } = overview;
    find("facts", HTMLElement).textContent =
      `Database ${database} · Counters in memory: ${amount(memory.counters)} (${bytes(memory.used_bytes)})`;
    chart.record(overview);
    choose();
    const asked = scope;
    const events = asked && (await api.events(asked));
    if (events && asked === scope) log.draw(events, asked, log_events);
    showHealth(null);
  } catch (error) {
    showHealth(error);
  }
}

async function refreshKeys() {
  const asked = scope;
  if (!asked || document.hidden) return;
  try {
    const busiest = await api.keys(asked);
    if (asked === scope) keys.draw(busiest);
  } catch (error) {
    keys.drawMessage(sentence(error));
  }
}

/** @param {unknown} error Null if all is well. */
function showHealth(error) {
  const locked = error instanceof api.Failure && error.status === 401;
  const status = find("status", HTMLElement);
  status.textContent = locked ? "Locked" : error ? "Offline" : "Live";
  status.className = `badge ${error ? "blocked" : "allowed"}`;

  const problem = find("problem", HTMLElement);
  const stale = !locked && scope ? " What is shown below is out of date." : "";
  const text = error && (!locked || api.hasToken()) ? sentence(error) + stale : "";
  // Written only when it changes, since a screen reader announces each write.
  if (problem.textContent !== text) problem.textContent = text;
  problem.hidden = text === "";

  find("sign-in", HTMLElement).hidden = !locked;
  dashboard.classList.toggle("stale", error !== null);
  if (locked) dashboard.hidden = true;
}

/**
 * Runs a task about once a second, sooner when hurried, and never two at once.
 * @param {() => Promise<void>} task
 * @param {number} rest Waits at least this many times as long as the task took.
 * @returns {() => void} Hurries the next run.
 */
function poll(task, rest) {
  let due = 0;
  let earliest = 0;
  setInterval(async () => {
    const start = performance.now();
    if (start < Math.max(due, earliest)) return;
    [due, earliest] = [start + POLL_MS - SOON_MS / 2, Infinity];
    await task();
    earliest = performance.now() + rest * (performance.now() - start);
  }, SOON_MS);
  return () => (due = 0);
}

const polls = [poll(refresh, 0), poll(refreshKeys, KEYS_REST)];
const hurry = () => polls.forEach((hurryOne) => hurryOne());

addEventListener("hashchange", choose);
filter.addEventListener("change", choose);
find("sign-in", HTMLFormElement).addEventListener("submit", (event) => {
  event.preventDefault();
  api.setToken(find("token", HTMLInputElement).value);
  hurry();
});
tester.start({ onCall: log.record, onEnd: hurry });
