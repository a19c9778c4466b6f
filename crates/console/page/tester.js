// The tester: real calls to `rl_consume`, or an explanation, with a context that the user edits.

import { grantNote } from "./actions.js";
import * as api from "./api.js";
import { example } from "./context.js";
import { badge, clipped, element, find, note, show, strong } from "./dom.js";
import { amount, duration, sentence } from "./format.js";
import { hasAlgorithm } from "./rules.js";

/** How long a call keeps its slot of a concurrency rule. */
const HOLD = "10 seconds";

const form = find("tester", HTMLFormElement);
const context = find("context", HTMLTextAreaElement);
const outcome = find("outcome", HTMLOutputElement);
const stopButton = find("stop", HTMLButtonElement);
const restore = find("restore", HTMLButtonElement);

/** @type {Map<string, string>} What the user typed, by rule set. */
const edits = new Map();
let [ruleSet, suggestion, takesSlots] = ["", "", false];
/** @type {api.Request | null} The run in progress, which ends when this changes. */
let current = null;

/**
 * @typedef {object} Listeners
 * @property {(ruleSet: string, call: api.Call) => void} onCall
 * @property {() => void} onEnd Of a run of calls.
 */

/** @param {Listeners} listeners */
export function start({ onCall, onEnd }) {
  context.addEventListener("input", () => {
    edits.set(ruleSet, context.value);
    fill();
  });
  restore.addEventListener("click", () => {
    edits.delete(ruleSet);
    fill();
    context.focus();
  });
  stopButton.addEventListener("click", stop);
  // A burst can be over before the second half of a double click.
  for (const id of ["burst", "gradual"]) {
    find(id, HTMLElement).addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  }
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (current) return;
    const pace = event.submitter?.id;
    const cost = find("cost", HTMLInputElement).value;
    const request = { rule_set: ruleSet, context: context.value, cost, hold: takesSlots ? HOLD : undefined };
    const calls = pace === "single" ? 1 : find("calls", HTMLInputElement).valueAsNumber;
    const gap = pace === "gradual" ? find("gap", HTMLInputElement).valueAsNumber : 0;
    setRun(request);
    try {
      await (pace === "explain" ? explain(request) : run(request, calls, gap, onCall));
    } catch (error) {
      const remedy = api.lacksGrant(error) ? [note(grantNote("use"))] : [];
      if (current === request) outcome.replaceChildren(badge("errors", "Error"), sentence(error), ...remedy);
    }
    if (current === request) stop();
    onEnd();
  });
}

/**
 * @param {string} name
 * @param {api.Rule[]} rules
 */
export function choose(name, rules) {
  if (name !== ruleSet) outcome.replaceChildren(note("No calls yet"));
  [ruleSet, suggestion] = [name, JSON.stringify(example(rules), null, 2)];
  takesSlots = rules.some((rule) => rule.mode !== "off" && hasAlgorithm(rule, "concurrency"));
  let caption = takesSlots ? `A call holds its slot for ${HOLD}` : "All but Explain are charged";
  if (rules.some((rule) => hasAlgorithm(rule, "allocation"))) caption = "Only Explain works on an allocation";
  show("tester-caption", caption);
  fill();
}

export const stop = () => setRun(null);

/** The example follows the rules, until the user writes something else. */
function fill() {
  const text = edits.get(ruleSet) ?? suggestion;
  if (context.value !== text) context.value = text;
  restore.hidden = text === suggestion;
}

/**
 * @param {api.Request} request
 * @param {number} calls
 * @param {number} gap In milliseconds.
 * @param {Listeners["onCall"]} onCall
 */
async function run(request, calls, gap, onCall) {
  for (let made = 1, allowed = 0; current === request; made++) {
    const call = await api.consume(request);
    onCall(request.rule_set, call);
    if (current !== request) return;
    allowed += Number(call.decision.allowed);
    const tally = `${made} of ${calls} sent: ${allowed} allowed, ${made - allowed} denied`;
    outcome.replaceChildren(...describe(call.decision), ...(calls > 1 ? [note(tally)] : []));
    if (made === calls) return;
    if (gap > 0) await new Promise((resolve) => setTimeout(resolve, gap));
  }
}

/** @param {api.Request} request */
async function explain(request) {
  const { decision, rules } = await api.explain(request);
  if (current !== request) return;
  const list = element("ul", { className: "explanation" }, ...rules.map(explained));
  outcome.replaceChildren(...describe(decision), note("Nothing was charged"), list);
}

/** @param {api.Explanation} rule */
function explained({ name, mode, applies, why, key = "", cost = 1, state }) {
  if (!applies || !state) return element("li", {}, strong(name), note(why), badge("", "Skips"));
  const denies = mode === "shadow" ? badge("shadow", "Would deny") : badge("denied", "Denies");
  const figures = note(`cost ${amount(cost)} · ${amount(state.remaining)} left`);
  const verdict = state.allowed ? badge("allowed", "Allows") : denies;
  return element("li", { title: why }, strong(name), element("code", {}, clipped(key)), figures, verdict);
}

/**
 * The buttons stay where they are and are never `disabled`, so that none loses the focus.
 * @param {api.Request | null} run
 */
function setRun(run) {
  current = run;
  for (const button of form.querySelectorAll(".buttons button")) {
    button.ariaDisabled = String((button === stopButton) === (run === null));
  }
}

/** @param {api.Decision} decision */
function describe({ allowed, failed_rule, reason, limit, remaining, retry_after }) {
  if (allowed) {
    const left = limit === null ? "no limit applies" : `${amount(remaining)} of ${amount(limit)} left`;
    const slot = retry_after ? `, starting in ${duration(retry_after)}` : "";
    return [badge("allowed", "Allowed"), left + slot];
  }
  const never = reason === "cost" ? "this cost can never fit" : "it has no end";
  const retry = retry_after === null ? never : `retry in ${duration(retry_after)}`;
  return [badge("denied", "Denied"), `by ${failed_rule ?? "a ban"}; ${retry}`];
}
