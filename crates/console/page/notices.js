// Whatever is out of the ordinary: a pause, a backlog, a lost connection, a missing rule set.

import { actionButton } from "./actions.js";
import { hasToken } from "./api.js";
import { element, find, show, strong, update } from "./dom.js";
import { counted, duration, moment, sentence, wait } from "./format.js";

/** A busy database saves its counters every ten seconds. */
const BEHIND_SECONDS = 30;

/**
 * @param {import("./api.js").Overview} overview
 * @param {string | undefined} ruleSet
 */
export function draw({ at, health, pauses }, ruleSet) {
  setStatus("Live", "allowed");
  show("problem");
  show("health", ...behind(health));
  const banners = pauses.map(({ rule_set, rule, until }) => {
    const what = rule === null ? `The rule set ${rule_set}` : `The rule ${rule}`;
    const where = rule !== null && rule_set !== ruleSet ? ` in ${rule_set}` : "";
    const text = element(
      "p",
      {},
      strong(`${what} is paused${where}.`),
      ` It counts calls but denies none until ${moment(until)}, in ${wait(until, at)}.`,
    );
    // Resuming a whole rule set ends the pauses of its rules too.
    const ended = pauses.filter((it) => it.rule_set === rule_set && it.rule === (rule ?? it.rule));
    return element(
      "div",
      { className: "banner shadow" },
      text,
      actionButton("resume", { rule_set, rule, pauses: ended }),
    );
  });
  show("pauses", ...banners);
}

export const clear = () => show("pauses");

/** @param {import("./api.js").Health} health */
function behind({ unsaved, oldest_unsaved, journal_rows, worker_pid, last_error }) {
  const age = oldest_unsaved ?? 0;
  if (age < BEHIND_SECONDS && last_error === null) return [];
  const facts = [
    `${counted(unsaved, "counter")} unsaved${age > 0 ? `, the oldest for ${duration(age)}` : ""}`,
    counted(journal_rows, "journal row"),
    worker_pid === null ? "no worker" : `worker ${worker_pid}`,
  ];
  const error = last_error === null ? "" : ` Last error: ${last_error}`;
  return [element("p", {}, strong("Saving counters is behind."), ` ${facts.join("; ")}.${error}`)];
}

/** @param {string | undefined} ruleSet */
export function drawMissing(ruleSet) {
  const title = ruleSet === undefined ? "No rule sets yet" : `There is no rule set “${ruleSet}”`;
  update(find("missing-title", HTMLElement), [title]);
  find("define", HTMLElement).hidden = ruleSet !== undefined;
  find("dropped", HTMLElement).hidden = ruleSet === undefined;
}

/**
 * @param {unknown} error
 * @param {boolean} locked
 * @param {string} [grant] The SQL that would put it right.
 */
export function drawFailure(error, locked, grant) {
  setStatus(locked ? "Locked" : grant ? "No access" : "Offline", "denied");
  update(find("observe-grant", HTMLElement), [grant ?? ""]);
  if (grant || (locked && !hasToken())) show("problem");
  else show("problem", sentence(error) + (locked ? "" : " Anything shown below is out of date."));
}

/**
 * @param {string} text
 * @param {string} tone
 */
function setStatus(text, tone) {
  const status = find("status", HTMLElement);
  update(status, [text]);
  status.className = `badge ${tone}`;
  document.body.classList.toggle("stale", text === "Offline");
}
