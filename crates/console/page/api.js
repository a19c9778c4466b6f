// The console's HTTP interface. The queries in ../src/queries build these shapes.

/**
 * @typedef {Record<string, string | number>} Case An algorithm or a cost, perhaps with `when`.
 * @typedef {object} Stats
 * @property {number} allowed
 * @property {number} denied
 * @property {number} shadow_denied
 * @property {number} skipped
 * @property {number} errors
 * @property {string[] | null} unseen
 *
 * @typedef {object} Rule A row of `rate_limit.rules`, as the rule set in view meets it.
 * @property {string} rule_set The one that defines it.
 * @property {string} name
 * @property {string} [description]
 * @property {string} key
 * @property {Case | Case[]} policy
 * @property {string | number | Case[]} [cost]
 * @property {string[]} conditions Its includes' `when`, and its own.
 * @property {string} [counts]
 * @property {string} [storage]
 * @property {string} [block_for]
 * @property {"enforce" | "shadow" | "off"} mode
 * @property {boolean} paused
 * @property {Stats | null} stats
 *
 * @typedef {{rule_set: string, rule: string | null, until: string}} Pause
 * @typedef {"all" | "denied" | "none"} LogEvents
 * @typedef {object} Health
 * @property {number} unsaved
 * @property {number | null} oldest_unsaved In seconds.
 * @property {number} journal_rows
 * @property {number | null} worker_pid
 * @property {string | null} last_error
 *
 * @typedef {object} Overview
 * @property {string} database
 * @property {string} at The database's clock.
 * @property {LogEvents} log_events
 * @property {{counters: number, used_bytes: number}} memory
 * @property {Health} health
 * @property {string[]} rule_sets
 * @property {Rule[]} rules
 * @property {Pause[]} pauses
 *
 * @typedef {object} Usage
 * @property {string} rule
 * @property {string} key
 * @property {number | null} limit
 * @property {number} used
 * @property {number | null} remaining
 * @property {string | null} reset_at
 * @property {string | null} blocked_until
 * @property {number} denied
 *
 * @typedef {object} Override
 * @property {string} rule_set
 * @property {string} kind
 * @property {string} match JSON.
 * @property {string | null} rule
 * @property {number | null} factor
 * @property {number | null} to_limit
 * @property {string | null} until
 * @property {string | null} note
 *
 * @typedef {object} Standing What `rl_usage` has besides.
 * @property {number | null} credit
 * @property {string | null} last_denied_at
 * @property {Override | null} override The one that applies.
 * @typedef {Usage & Standing} KeyUsage
 *
 * @typedef {object} Period
 * @property {string} rule
 * @property {string} period_start
 * @property {string} period_end
 * @property {number | null} limit
 * @property {number} used
 * @property {number} credit_used
 * @property {number} overage
 *
 * @typedef {object} Credit
 * @property {string} rule
 * @property {string | null} id Null if it is allowance that has rolled over.
 * @property {number} amount
 * @property {number} remaining
 * @property {string | null} granted_at
 * @property {string | null} expires_at
 * @property {boolean} has_ended
 * @property {string | null} note
 *
 * @typedef {object} Customer
 * @property {string} at
 * @property {KeyUsage[]} usage
 * @property {KeyUsage[]} shared Of the keys that all callers share.
 * @property {Override[]} overrides
 * @property {Credit[]} credits
 * @property {Period[]} history
 *
 * @typedef {"limit" | "blocked" | "cost" | "banned"} Reason
 * @typedef {object} LogEvent
 * @property {number} id
 * @property {string} first_at
 * @property {string} at
 * @property {string} rule_set The one that was called.
 * @property {string | null} rule Null if no rule applied, as is the key.
 * @property {string | null} key
 * @property {string | null} key_digest Set if `key` is only the start of the key.
 * @property {boolean} allowed
 * @property {boolean} shadow
 * @property {number | null} remaining
 * @property {Reason | null} reason
 * @property {number} count
 * @typedef {{events: LogEvent[], total: number, rest: number}} EventPage `rest` counts this page and the later ones.
 *
 * @typedef {{allowed: number, denied: number, shadow: number, errors: number}} Counts
 * @typedef {Counts & {start: number, gap: boolean}} Bar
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
 * @property {Reason | null} reason
 * @property {number | null} limit
 * @property {number | null} remaining
 * @property {number | null} retry_after
 * @property {Verdict[]} rules
 *
 * @typedef {object} Explanation
 * @property {string} name
 * @property {string} mode
 * @property {boolean} applies
 * @property {string} why
 * @property {string} [key]
 * @property {number} [cost]
 * @property {{allowed: boolean, remaining: number | null}} [state]
 *
 * @typedef {object} Rights
 * @property {boolean} actions Whether the console offers them at all.
 * @property {boolean} manage
 * @property {{observe: string, use: string, manage: string}} grants The SQL that gives each right.
 *
 * @typedef {{rule_set: string, context: string, cost: string, hold?: string}} Request
 * @typedef {{decision: Decision, at: string, log_events: LogEvents}} Call
 * @typedef {{rule_set: string, rule?: string}} Scope
 * @typedef {{result?: unknown, until?: string | null, replaced?: Override[], earlier?: Credit | null}} Outcome
 */

const TOKEN = "rate-limit-console-token";
/** Longer than the console waits for its database, so that its own answer comes first. */
const PATIENCE_MS = 20_000;
const SCAN_PATIENCE_MS = 70_000;

export class Failure extends Error {
  /**
   * @param {number} status 0 if there was no answer.
   * @param {string} message
   * @param {string} [code] The database's SQLSTATE.
   */
  constructor(status, message, code) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** @param {unknown} error */
export const lacksGrant = (error) => error instanceof Failure && error.code === "42501";

/**
 * The token lasts as long as the tab. It is not a cookie, which requests from other sites would carry.
 * @param {string} token
 */
export const setToken = (token) => sessionStorage.setItem(TOKEN, token);

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;

/** @type {(ruleSet: string, signal: AbortSignal) => Promise<Overview>} */
export const overview = (rule_set, signal) => get("overview", { rule_set }, signal);

/** @type {(ruleSet?: string) => Promise<Rights>} */
export const rights = (rule_set) => get("rights", rule_set === undefined ? {} : { rule_set });

/** @type {(scope: Scope, signal: AbortSignal) => Promise<{keys: Usage[], at: string, seconds: number}>} */
export const keys = (scope, signal) => get("keys", scope, signal, SCAN_PATIENCE_MS);

/** @type {(question: Record<string, string>, signal: AbortSignal) => Promise<Override[]>} */
export const overrides = (question, signal) => get("overrides", question, signal);

/** @type {(question: object, signal: AbortSignal) => Promise<{bars: Bar[], rules: Counts[]}>} */
export const traffic = (question, signal) => post("traffic", question, signal);

/** @type {(question: object, signal: AbortSignal) => Promise<EventPage>} */
export const events = (question, signal) => post("events", question, signal);

/** @type {(question: object, signal: AbortSignal) => Promise<Customer>} */
export const customer = (question, signal) => post("customer", question, signal);

/** @type {(question: object, signal: AbortSignal) => Promise<Decision>} */
export const peek = (question, signal) => post("peek", question, signal);

/** @type {(question: object, signal: AbortSignal) => Promise<{key: string | null}>} */
export const wholeKey = (question, signal) => post("whole_key", question, signal, SCAN_PATIENCE_MS);

/** @type {(parameters: object, signal: AbortSignal) => Promise<Override[]>} */
export const replaced = (parameters, signal) => post("replaced", parameters, signal);

/** @type {(request: Request) => Promise<Call>} */
export const consume = (request) => post("consume", request);

/** @type {(request: Request) => Promise<{decision: Decision, rules: Explanation[]}>} */
export const explain = (request) => post("explain", request);

/** @type {(name: string, parameters: object) => Promise<Outcome>} */
export const act = (name, parameters) => post(`actions/${name}`, parameters);

/**
 * @param {string} path
 * @param {Record<string, string>} query
 * @param {AbortSignal} [signal]
 * @param {number} [patience]
 */
const get = (path, query, signal, patience) => request(`${path}?${new URLSearchParams(query)}`, { signal }, patience);

/**
 * @param {string} path
 * @param {object} body
 * @param {AbortSignal} [signal]
 * @param {number} [patience]
 */
const post = (path, body, signal, patience) =>
  request(path, { method: "POST", body: JSON.stringify(body), signal }, patience);

/**
 * Never returns once `options.signal` is aborted, so that no answer is drawn in the wrong place.
 * @param {string} path
 * @param {RequestInit} options
 */
async function request(path, options, patience = PATIENCE_MS) {
  const headers = {
    "content-type": "application/json",
    "x-console-token": sessionStorage.getItem(TOKEN) ?? "",
  };
  const timeout = AbortSignal.timeout(patience);
  const signal = options.signal ? AbortSignal.any([options.signal, timeout]) : timeout;
  const response = await fetch(`api/${path}`, { ...options, headers, signal }).catch(() => null);
  const body = await response?.json().catch(() => undefined);
  options.signal?.throwIfAborted();
  if (!response) throw new Failure(0, "the console does not answer");
  if (response.ok && body !== undefined) return body;
  throw new Failure(response.status, body?.error ?? response.statusText, body?.code);
}
