// What each action asks for, and how it words its effect and its result.

import { matchInWords } from "./context.js";
import {
  agreement,
  amountField,
  choice,
  endFields,
  endInWords,
  endOf,
  matchFields,
  matchOf,
  noteField,
  ruleField,
} from "./fields.js";
import { amount, effectInWords, moment, shortened } from "./format.js";

/**
 * @typedef {import("./api.js").Override} Override
 * @typedef {import("./api.js").Outcome} Outcome
 * @typedef {import("./fields.js").Entered} Entered
 *
 * @typedef {object} Subject What an action is about.
 * @property {string} rule_set
 * @property {string} [title] The customer, in words.
 * @property {string} [context]
 * @property {import("./context.js").Field[]} [fields]
 * @property {boolean} [isUnseen] No call of the customer's is known.
 * @property {import("./api.js").KeyUsage[]} [counters] To choose from, the likeliest first.
 * @property {{name: string, key: string}[]} [rules] To choose from.
 * @property {Override} [override]
 * @property {import("./api.js").Credit} [credit]
 * @property {import("./api.js").Pause[]} [pauses] Those that the action may replace or end.
 * @property {string | null} [rule] Already chosen.
 *
 * @typedef {object} Action
 * @property {string} label
 * @property {string} title
 * @property {boolean} [harsh] Whether it denies calls, takes something away, or stops denying for everybody.
 * @property {boolean} [replaces] Whether the database is asked for the override that it would replace.
 * @property {(subject: Subject) => HTMLElement[]} fields
 * @property {(entered: Entered, subject: Subject) => string} summary
 * @property {(entered: Entered, subject: Subject) => object} parameters
 * @property {(outcome: Outcome) => string} done
 */

/** @param {Subject} subject */
const ruleNames = ({ counters, rules = [] }) => counters?.map(({ rule }) => rule) ?? rules.map(({ name }) => name);

/** @param {Subject} subject */
const matchField = ({ fields = [], rules = [] }) =>
  matchFields(
    fields,
    rules.map(({ key }) => key),
  );

/** @param {string | undefined} match */
const calls = (match) => `calls with ${match ? shortened(matchInWords(match)) : "…"}`;

/** @param {Subject} subject */
const who = ({ title = "" }) => shortened(title);

/** @type {(entered: Entered, subject: Subject) => import("./api.js").KeyUsage[]} */
const chosenCounters = ({ rule }, { counters = [] }) => counters.filter((it) => it.rule === (rule ?? it.rule));

/** @param {Override} override */
export const overrideInWords = (override) => {
  const { match, rule, until, note } = override;
  const end = until === null ? "with no end" : `until ${moment(until)}`;
  return `“${effectInWords(override)}” ${rule ? `in ${rule} ` : ""}for ${calls(match)}, ${end}${note ? ` (${shortened(note)})` : ""}`;
};

/** @param {import("./api.js").Pause} pause */
const pauseInWords = ({ rule, rule_set, until }) =>
  `the pause of ${rule ?? `all of ${rule_set}`}, which lasts until ${moment(until)}`;

/** @type {(what: string, endless?: string) => Action["done"]} */
const lasting =
  (what, endless = "until it is lifted") =>
  ({ until, replaced = [] }) =>
    `${what} ${until ? `until ${moment(until)}` : endless}.${replaced.map((old) => ` It replaced ${overrideInWords(old)}.`).join("")}`;

/** @type {(kind: string) => (entered: Entered) => object} */
const terms = (kind) => (entered) => ({
  kind,
  match: matchOf(entered),
  rule: entered["rule"],
  note: entered["note"],
  ...endOf(entered),
});

const A_DAY = { length: "1", endless: "Until lifted" };

/** @satisfies {Record<string, Action>} */
const DEFINITIONS = {
  reset: {
    label: "Reset",
    title: "Reset usage",
    fields(subject) {
      const names = ruleNames(subject);
      return [
        choice(
          "Rule",
          "rule",
          [...names, ...(names.length > 1 ? [""] : [])].map((name) => [name, name || "All of these"]),
        ),
      ];
    },
    summary(entered, subject) {
      const cleared = chosenCounters(entered, subject).map(
        ({ rule, used, blocked_until }) => `${amount(used)} used${blocked_until ? " and the block" : ""} in ${rule}`,
      );
      return `For ${who(subject)}, clears ${cleared.join("; ")}. Other rules, credit, history and overrides stay. It cannot be undone.`;
    },
    parameters: (entered, subject) => ({
      counters: chosenCounters(entered, subject).map(({ rule, key }) => ({ rule, key })),
    }),
    done: ({ result }) => (result ? `Counters and blocks cleared: ${result}.` : "There was nothing to clear."),
  },
  credit: {
    label: "Credit",
    title: "Add credit",
    fields: (subject) => [
      ruleField(ruleNames(subject)),
      amountField("Amount", "100"),
      ...endFields({ endless: "For ever" }),
      noteField(),
      ...(subject.isUnseen
        ? [agreement("No calls have been seen from this customer. I have checked the spelling.")]
        : []),
    ],
    summary(entered, subject) {
      const isOver = chosenCounters(entered, subject).some(({ used, limit }) => limit !== null && used > limit);
      const debt = isOver ? " They are over the limit, and it first pays off any overage of this period." : "";
      return (
        `Gives ${amount(Number(entered["amount"] ?? 0))} more in ${entered["rule"]} to ${who(subject)}. It is spent once ` +
        `the allowance is gone, and is good ${endInWords(entered, "for ever")}.${debt}`
      );
    },
    parameters: (entered, { context }) => ({
      context,
      rule: entered["rule"],
      amount: entered["amount"],
      note: entered["note"],
      ...endOf(entered),
    }),
    done(outcome) {
      const { result, earlier } = outcome;
      if (result) return lasting("Credited, and good", "for ever")(outcome);
      const done = earlier
        ? `credited ${amount(earlier.amount)} in ${earlier.rule}. To change that, revoke it`
        : "gone through";
      return `Nothing was added now: the earlier attempt had ${done}.`;
    },
  },
  revoke: {
    label: "Revoke",
    title: "Take a credit back",
    harsh: true,
    fields: () => [],
    summary(_, subject) {
      const { rule, id, note, remaining = 0, amount: whole = 0 } = subject.credit ?? {};
      return (
        `Takes back from ${who(subject)} what is left of the credit “${shortened(note || id || "")}” in ${rule}: ` +
        `${amount(remaining)} of ${amount(whole)}. What was spent stays paid, and other credits stay.`
      );
    },
    parameters: (_, { context, credit }) => ({ context, rule: credit?.rule, credit_id: credit?.id }),
    done: ({ result }) =>
      result
        ? `Revoked, and ${amount(Number(result))} taken back.`
        : "It has ended. Nothing was taken back now: it was used up, or had ended before.",
  },
  override: {
    label: "Override",
    title: "Override the limit",
    replaces: true,
    fields: (subject) => [
      ...matchField(subject),
      choice("Change", "change", [
        ["factor", "Multiply the limit by"],
        ["to_limit", "Set the limit to"],
      ]),
      amountField("Value", "2"),
      ruleField(ruleNames(subject), "All that count by it"),
      ...endFields(A_DAY),
      noteField(),
    ],
    summary(entered) {
      const [limit, value] = [
        `the limit of ${entered["rule"] ?? "each rule that counts by that value"}`,
        amount(Number(entered["amount"] ?? 0)),
      ];
      const effect = entered["change"] === "factor" ? `Multiplies by ${value} ${limit}` : `Sets ${limit} to ${value}`;
      return `${effect}, for ${calls(matchOf(entered))}, ${endInWords(entered)}. Usage is kept.`;
    },
    parameters: (entered) => ({ ...terms("scale")(entered), [entered["change"] ?? "factor"]: entered["amount"] }),
    done: lasting("Overridden"),
  },
  exempt: {
    label: "Exempt",
    title: "Exempt from limits",
    replaces: true,
    fields: (subject) => [
      ...matchField(subject),
      ruleField(ruleNames(subject), "The whole rule set"),
      ...endFields(A_DAY),
      noteField(),
    ],
    summary: (entered, { rule_set }) =>
      `Skips ${entered["rule"] ?? `every rule of ${rule_set}`} for ${calls(matchOf(entered))}, ` +
      `${endInWords(entered)}. They are not limited there, and only an allocation still counts them.`,
    parameters: terms("exempt"),
    done: lasting("Exempt"),
  },
  ban: {
    label: "Ban",
    title: "Ban from the rule set",
    harsh: true,
    replaces: true,
    fields: (subject) => [...matchField(subject), ...endFields(A_DAY), noteField()],
    summary: (entered, { rule_set }) =>
      `Denies all ${calls(matchOf(entered))} in ${rule_set}, and in the rule sets that include it, ${endInWords(entered)}.`,
    parameters: terms("ban"),
    done: lasting("Banned"),
  },
  lift: {
    label: "Lift",
    title: "Lift an override",
    fields: () => [],
    summary: (_, { override }) => `Removes ${override && overrideInWords(override)}. Other overrides and usage stay.`,
    parameters: (_, { override }) => ({ match: override?.match, rule: override?.rule, kind: override?.kind }),
    done: ({ result }) => (result ? "Lifted." : "Nothing was lifted: it was already gone."),
  },
  block: {
    label: "Block",
    title: "Block in one rule",
    harsh: true,
    fields: (subject) => [ruleField(ruleNames(subject)), ...endFields({ length: "1", unit: "hours" })],
    summary(entered, subject) {
      const until = chosenCounters(entered, subject)[0]?.blocked_until;
      const present = until ? ` They are already blocked until ${moment(until)}, and the later end holds.` : "";
      return `Makes ${entered["rule"]} deny ${who(subject)} ${endInWords(entered)}.${present}`;
    },
    parameters: (entered, { context }) => ({ context, rule: entered["rule"], ...endOf(entered) }),
    done: lasting("Blocked", "for a moment that has already passed"),
  },
  unblock: {
    label: "Unblock",
    title: "End a block",
    fields: () => [],
    summary: (_, subject) =>
      `Ends the block of ${who(subject)} in ${ruleNames(subject)[0]}. Usage stays, so a key that is still at its limit ` +
      "is denied again, and may be blocked again. A reset clears both.",
    parameters: (_, { counters: [counter] = [] }) => ({ rule: counter?.rule, key: counter?.key }),
    done: ({ result }) => (result ? "Unblocked." : "Nothing was changed: the block had already ended."),
  },
  pause: {
    label: "Pause",
    title: "Pause limiting",
    harsh: true,
    fields: (subject) => [
      ruleField(ruleNames(subject), "The whole rule set"),
      ...endFields({ length: "15", unit: "minutes" }),
    ],
    summary(entered, { rule_set, pauses = [] }) {
      const old = pauses.find((it) => it.rule_set === rule_set && it.rule === (entered["rule"] ?? null));
      const what = entered["rule"] ? `The rule ${entered["rule"]}` : `Every rule of ${rule_set}`;
      return `${what} goes on counting but denies nobody, ${endInWords(entered)}. Bans stay.${old ? ` It replaces ${pauseInWords(old)}.` : ""}`;
    },
    parameters: (entered) => ({ rule: entered["rule"], ...endOf(entered) }),
    done: lasting("Paused"),
  },
  resume: {
    label: "Resume",
    title: "Resume limiting",
    fields: () => [],
    summary: (_, { pauses = [] }) =>
      `Ends ${pauses.map(pauseInWords).join(", and ")}. Whoever went over a limit meanwhile is denied.`,
    parameters: (_, { rule }) => ({ rule }),
    done: ({ result }) =>
      result ? `Resumed. Pauses ended: ${result}.` : "Nothing was changed: the pause had already ended.",
  },
};

/** @type {Record<keyof typeof DEFINITIONS, Action>} */
export const ACTIONS = DEFINITIONS;
