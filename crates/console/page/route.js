// Where the user is: a rule set, and one customer of it or one view of its traffic.

import { clipped, element } from "./dom.js";

/**
 * @typedef {object} Route
 * @property {string} [set]
 * @property {string} [rule] The one in view, or the one that `key` is of.
 * @property {string} [key]
 * @property {string} [digest] Set if `key` is only the start of the key.
 * @property {string} [match] A context that is no secret, since an override shows it.
 * @property {string} [step] The seconds in a bar of the chart.
 * @property {string} [bar] The start of the chosen bar.
 * @property {string} [context]
 * @property {boolean} [whole] Whether `context` is all of a call's.
 */

/** @returns {Route} */
export function current() {
  const address = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return { ...address, context: history.state?.context ?? address["match"], whole: history.state?.whole };
}

/** @param {Route} route */
export const isCustomer = ({ key, context }) => (key ?? context) !== undefined;

/**
 * A context stays out of the address, since it may hold a secret that the rules only keep hashed.
 * @param {Route} route
 */
export function href({ set, rule, key, digest, match, step, bar, context }) {
  const parts = Object.entries({ set, rule, key, digest, match, step, bar });
  const given = parts.flatMap(([name, value]) => (value === undefined ? [] : [[name, value]]));
  return `#${new URLSearchParams(given)}${context === undefined ? "" : "&customer"}`;
}

/** @param {Route} route */
export function go(route) {
  history.pushState({ context: route.context, whole: route.whole }, "", href(route));
  dispatchEvent(new PopStateEvent("popstate"));
}

/**
 * Changes the dashboard's view, which a reload or a link then keeps.
 * @param {Route} changes
 */
export function change(changes) {
  history.replaceState(null, "", href({ ...current(), ...changes }));
  dispatchEvent(new PopStateEvent("popstate"));
}

/**
 * @param {Route} route
 * @param {string} text
 */
export const link = (route, text) => element("a", { href: href(route) }, clipped(text));

/**
 * @param {string} set
 * @param {{key: string, rule: string | null, key_digest?: string | null}} counter
 */
export const keyLink = (set, { key, rule, key_digest }) =>
  link({ set, key, rule: rule ?? undefined, digest: key_digest ?? undefined }, key_digest ? `${key}…` : key);
