// The tester: real calls to `rl_consume`, with a context that the user edits.

import { consume } from "./api.js";
import { badge, element, find } from "./dom.js";
import { amount, duration, sentence } from "./format.js";

const form = find("tester", HTMLFormElement);
const context = find("context", HTMLTextAreaElement);
const outcome = find("outcome", HTMLOutputElement);
const stop = find("stop", HTMLButtonElement);

/** @type {Map<string, string>} What the user typed, by rule set. */
const edits = new Map();
/** @type {string} */
let ruleSet;
/** @type {object | null} Stands for the run in progress, which ends when this changes. */
let current = null;

/**
 * @typedef {object} Listeners
 * @property {(ruleSet: string, call: import("./api.js").Call) => void} onCall
 * @property {() => void} onEnd Of a run of calls.
 */

/** @param {Listeners} listeners */
export function start({ onCall, onEnd }) {
  context.addEventListener("input", () => edits.set(ruleSet, context.value));
  stop.addEventListener("click", () => setRun(null));
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const pace = event.submitter?.id;
    const calls = pace === "single" ? 1 : find("calls", HTMLInputElement).valueAsNumber;
    const gap = pace === "gradual" ? find("gap", HTMLInputElement).valueAsNumber : 0;
    run(calls, gap, onCall).then(onEnd);
  });
}

/**
 * @param {string} name
 * @param {import("./api.js").Rule[]} rules
 */
export function choose(name, rules) {
  if (name === ruleSet) return;
  ruleSet = name;
  setRun(null);
  context.value = edits.get(name) ?? JSON.stringify(example(rules), null, 2);
  outcome.replaceChildren(note("No calls yet"));
}

/**
 * @param {number} calls
 * @param {number} gap In milliseconds.
 * @param {Listeners["onCall"]} onCall
 */
async function run(calls, gap, onCall) {
  const cost = find("cost", HTMLInputElement).value;
  const request = { rule_set: ruleSet, context: context.value, cost };
  setRun(request);
  try {
    for (let made = 1, allowed = 0; current === request; made++) {
      const call = await consume(request);
      onCall(request.rule_set, call);
      if (current !== request) return;
      allowed += Number(call.decision.allowed);
      const tally = `${made} of ${calls} sent: ${allowed} allowed, ${made - allowed} blocked`;
      outcome.replaceChildren(...describe(call.decision), ...(calls > 1 ? [note(tally)] : []));
      if (made === calls) return;
      if (gap > 0) await new Promise((resolve) => setTimeout(resolve, gap));
    }
  } catch (error) {
    outcome.replaceChildren(badge("shadow", "Error"), sentence(error));
  } finally {
    if (current === request) setRun(null);
  }
}

/** @param {object | null} run */
function setRun(run) {
  current = run;
  for (const button of form.querySelectorAll("button")) {
    button.hidden = (button === stop) === (run === null);
  }
}

/** @param {import("./api.js").Decision} decision */
function describe({ allowed, failed_rule, reason, limit, remaining, retry_after }) {
  if (allowed) {
    const left = limit === null ? "no limit applies" : `${amount(remaining)} of ${amount(limit)} left`;
    const slot = retry_after ? `, starting in ${duration(retry_after)}` : "";
    return [badge("allowed", "Allowed"), left + slot];
  }
  const never = reason === "cost" ? "this cost can never fit" : "it does not renew";
  const retry = retry_after === null ? never : `retry in ${duration(retry_after)}`;
  return [badge("blocked", "Blocked"), `by ${failed_rule}; ${retry}`];
}

/** @param {string} text */
const note = (text) => element("span", { className: "note" }, text);

/**
 * A context with a value for each placeholder in the rules' keys.
 * @param {import("./api.js").Rule[]} rules
 */
function example(rules) {
  // With no prototype, a path such as `__proto__.x` is a path like any other.
  const root = Object.create(null);
  const templates = rules.map((rule) => rule.key).join(" ");
  for (const [, path = "", filters = ""] of templates.matchAll(/\{([^{}|]+)([^{}]*)\}/g)) {
    const names = path.trim().split(".");
    const leaf = names.pop() ?? "";
    let parent = root;
    for (const name of names) {
      if (typeof parent[name] !== "object") parent[name] = Object.create(null);
      parent = parent[name];
    }
    if (/\bip\b/i.test(filters)) parent[leaf] = "192.0.2.1";
    else parent[leaf] ??= "test";
  }
  return root;
}
