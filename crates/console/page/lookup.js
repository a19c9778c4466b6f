// Finding out all that the database knows of the customer whom a key or a context names.

import * as api from "./api.js";
import { asContext, fieldsOf, fieldsOfKey, isRange } from "./context.js";

/**
 * @typedef {import("./route.js").Route & {set: string}} Place
 * @typedef {import("./context.js").Field} Field
 *
 * @typedef {object} Identity
 * @property {Field[]} fields The values that are known to be theirs.
 * @property {string} [key] As much of it as is known.
 * @property {boolean} [isCut] Whether that is only its start.
 * @property {string} [context] Set if the usage was found by it.
 * @property {api.Decision} [decision] What a call with their whole context would get.
 * @property {api.Failure} [refusal] Why the context gave no usage, or no decision.
 *
 * @typedef {api.Customer & Identity & {denials: api.EventPage}} Found
 */

const DENIALS_SHOWN = 20;

/** @type {Map<string, unknown>} Answers that are not asked for again: a refusal is logged, and a search is slow. */
const remembered = new Map();

export const forget = () => remembered.clear();

/**
 * @param {Place} place
 * @param {api.Rule[]} rules
 * @param {AbortSignal} signal
 * @returns {Promise<Found>}
 */
export async function lookUp(place, rules, signal) {
  const found = await (place.key === undefined ? byContext(place, signal) : byKey(place, place.key, rules, signal));
  const whose = found.isCut
    ? { digest: place.digest }
    : { counters: found.usage.map(({ rule, key }) => ({ rule, key })) };
  const question = { rule_set: place.set, ...whose, result: "unallowed", size: DENIALS_SHOWN };
  return { ...found, denials: await api.events(question, signal) };
}

/**
 * The answer, or else the database's objection to the context or the role.
 * @template Question, Answer
 * @param {(question: Question, signal: AbortSignal) => Promise<Answer>} ask
 * @param {Question} question
 * @param {AbortSignal} signal
 * @returns {Promise<Answer | api.Failure>}
 */
async function attempt(ask, question, signal) {
  const name = JSON.stringify(question);
  const refusal = remembered.get(name);
  if (refusal instanceof api.Failure) return refusal;
  try {
    return await ask(question, signal);
  } catch (error) {
    if (!(error instanceof api.Failure && (error.status === 400 || api.lacksGrant(error)))) throw error;
    remembered.set(name, error);
    return error;
  }
}

/**
 * A context that gives no key, such as a range of addresses, can still have overrides.
 * @param {Place} place
 * @param {AbortSignal} signal
 * @returns {Promise<api.Customer & Identity>}
 */
async function byContext({ set: rule_set, context = "", whole }, signal) {
  const counted = await attempt(api.customer, { rule_set, context, values: context }, signal);
  if (api.lacksGrant(counted)) throw counted;
  const isCounted = !(counted instanceof api.Failure);
  const found = isCounted ? counted : await attempt(api.customer, { rule_set, values: context }, signal);
  if (found instanceof api.Failure) throw found;
  const identity = { fields: fieldsOf(context), ...(isCounted ? { context } : { refusal: counted }) };
  if (!whole) return { ...found, ...identity };
  const decision = await attempt(api.peek, { rule_set, context }, signal);
  return { ...found, ...identity, ...(decision instanceof api.Failure ? { refusal: decision } : { decision }) };
}

/**
 * Most actions take a context, so for a key it is guessed. It counts if it leads to the same counters.
 * @param {Place} place
 * @param {string} start
 * @param {api.Rule[]} rules
 * @param {AbortSignal} signal
 * @returns {Promise<api.Customer & Identity>}
 */
async function byKey({ set: rule_set, rule, digest }, start, rules, signal) {
  const key = digest === undefined ? start : await wholeKey({ rule_set, key: start, digest }, signal);
  if (key === null) return { ...(await api.customer({ rule_set }, signal)), fields: [], key: start, isCut: true };

  /** @param {string | undefined} wanted */
  const templateOf = (wanted) => rules.find(({ name }) => name === wanted)?.key;
  const namesakes = await api.customer({ rule_set, key }, signal);
  const templates = new Set(templateOf(rule) ? [templateOf(rule)] : namesakes.usage.map((it) => templateOf(it.rule)));
  const [template] = templates;
  // The same text under two templates may be two customers, such as user 7 and team 7.
  if (template === undefined || templates.size > 1) return { ...namesakes, fields: [], key };

  const { fields, digests } = fieldsOfKey(template, key);
  const values = asContext(fields);
  if (fields.length > 0 && digests.length === 0 && !fields.some(isRange)) {
    const found = await attempt(api.customer, { rule_set, context: values, values }, signal);
    if (
      !(found instanceof api.Failure) &&
      found.usage.some((it) => it.key === key && templateOf(it.rule) === template)
    ) {
      return { ...found, fields, key, context: values };
    }
  }
  const found = await api.customer(
    { rule_set, values, ...(digests.length > 0 && { digests: asContext(digests) }) },
    signal,
  );
  return { ...found, usage: namesakes.usage.filter((it) => templateOf(it.rule) === template), fields, key };
}

/**
 * @param {{rule_set: string, key: string, digest: string}} question
 * @param {AbortSignal} signal
 */
async function wholeKey(question, signal) {
  if (!remembered.has(question.digest)) remembered.set(question.digest, (await api.wholeKey(question, signal)).key);
  return /** @type {string | null} */ (remembered.get(question.digest));
}
