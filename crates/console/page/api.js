// The console's HTTP interface. The queries in ../src/queries build these shapes.

/**
 * @typedef {Record<string, string | number>} Case An algorithm or a cost, perhaps with `when`.
 * @typedef {object} Rule A row of `rate_limit.rules`, with its totals.
 * @property {string} rule_set
 * @property {string} [include] If set, the row has no other field.
 * @property {string} name
 * @property {string} key
 * @property {Case | Case[]} policy
 * @property {string | number | Case[]} [cost]
 * @property {string} [when]
 * @property {string} [counts]
 * @property {string} [storage]
 * @property {string} [block_for]
 * @property {string} mode
 * @property {number} allowed
 * @property {number} denied
 * @property {number} shadow_denied
 *
 * @typedef {"all" | "denied" | "none"} LogEvents
 * @typedef {object} Overview
 * @property {string} database
 * @property {string} at
 * @property {LogEvents} log_events
 * @property {{counters: number, used_bytes: number}} memory
 * @property {Rule[]} rules
 *
 * @typedef {object} Usage
 * @property {string} at The database's clock.
 * @property {string} rule
 * @property {string} key
 * @property {number | null} limit
 * @property {number | null} remaining
 * @property {string | null} reset_at
 * @property {string | null} blocked_until
 *
 * @typedef {object} LogEvent
 * @property {string} at
 * @property {string | null} rule Null if no rule applied, as is the key.
 * @property {string | null} key
 * @property {boolean} allowed
 * @property {boolean} shadow
 * @property {number | null} remaining
 *
 * @typedef {object} Verdict
 * @property {string} name
 * @property {string} key
 * @property {boolean} allowed
 * @property {number | null} limit
 * @property {number | null} remaining
 * @property {"shadow"} [mode]
 *
 * @typedef {object} Decision
 * @property {boolean} allowed
 * @property {string | null} failed_rule
 * @property {"limit" | "blocked" | "cost" | null} reason
 * @property {number | null} limit
 * @property {number | null} remaining
 * @property {number | null} retry_after
 * @property {Verdict[]} rules
 *
 * @typedef {{decision: Decision, at: string, log_events: LogEvents}} Call
 * @typedef {{rule_set: string, rule?: string}} Scope
 */

const TOKEN = "rate-limit-console-token";
/** Longer than the console waits for its database, so that its own answer comes first. */
const PATIENCE_MS = 20_000;
const SCAN_PATIENCE_MS = 70_000;

export class Failure extends Error {
  /**
   * @param {number} status 0 if there was no answer.
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * The token lasts as long as the tab. It is not a cookie, which requests from other sites would carry.
 * @param {string} token
 */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** @returns {Promise<Overview>} */
export const overview = () => request("overview");

/**
 * @param {Scope} scope
 * @returns {Promise<Usage[]>}
 */
export const keys = (scope) =>
  request(`keys?${new URLSearchParams(scope)}`, { signal: AbortSignal.timeout(SCAN_PATIENCE_MS) });

/**
 * @param {Scope} scope
 * @returns {Promise<LogEvent[]>}
 */
export const events = (scope) => request(`events?${new URLSearchParams(scope)}`);

/**
 * @param {{rule_set: string, context: string, cost: string}} call
 * @returns {Promise<Call>}
 */
export const consume = (call) => request("consume", { method: "POST", body: JSON.stringify(call) });

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function request(path, options) {
  const headers = {
    "content-type": "application/json",
    "x-console-token": sessionStorage.getItem(TOKEN) ?? "",
  };
  const signal = AbortSignal.timeout(PATIENCE_MS);
  const response = await fetch(`api/${path}`, { headers, signal, ...options }).catch(() => {
    throw new Failure(0, "the console does not answer");
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({ error: response.statusText }));
  throw new Failure(response.status, body.error);
}
