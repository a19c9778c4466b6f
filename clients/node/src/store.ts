/** What the stores for other limiters have in common. The limits stay in the application's code. */

import type { Client } from "./client.js";
import type { Decision } from "./decision.js";
import { RateLimitError } from "./errors.js";
import { toJson } from "./json.js";
import type { RateLimiter } from "./limiter.js";

/** Defines the one rule set that serves every store. */
export const STORES_SQL = `SELECT rl_define('stores', '[
  {"name": "fixed", "key": "{key}", "when": "exists($.fixed)", "counts": "attempts",
   "policy": {"algorithm": "fixed_window", "start": "first_call", "limit": "$.fixed", "window": "$.window"}},
  {"name": "moving", "key": "{key}", "when": "exists($.moving)", "counts": "attempts",
   "policy": {"algorithm": "sliding_window", "limit": "$.moving", "window": "$.window"}},
  {"name": "block", "key": "{key}", "when": "exists($.block)", "counts": "attempts",
   "policy": {"algorithm": "unlimited"}}]');`;

const RULE_SET = "stores";
/** An unknown rule set, and no grant on it. */
const NOT_SET_UP = new Set(["42704", "42501"]);
/** A limit for a count that is to go on past the application's own. */
const NEVER_REACHED = 1e12;

/** A context of the rule set. Each rule applies if there is a member of its name. */
export interface Counter {
  readonly key: string;
  /** In seconds. */
  readonly window: number;
  readonly fixed?: number;
  readonly moving?: number;
  readonly block?: true;
}

/** A count in a window that starts at its first hit. */
export function hitCounter(key: string, milliseconds: number): Counter {
  return { key, window: milliseconds / 1000, fixed: NEVER_REACHED };
}

/** How much of its limit an allowed call has left used. In an allowed outage, only the call itself. */
export function used({ limit, remaining }: Decision): number {
  return limit === null || remaining === null ? 1 : limit - remaining;
}

/** Milliseconds until an allowed call's window ends, by the server's clock alone. */
export function timeToReset({ reset_at, available_at }: Decision): number | undefined {
  return reset_at && available_at ? Date.parse(reset_at) - Date.parse(available_at) : undefined;
}

export class Counters {
  private readonly client: Client;

  constructor(limiter: RateLimiter) {
    if (!limiter?.client) throw new TypeError("the first argument must be a RateLimiter");
    this.client = limiter.client;
  }

  consume(context: Counter, cost?: number): Promise<Decision> {
    return this.client.decide(toJson({ rule_set: RULE_SET, context, cost })).catch(explain);
  }

  async refund(context: Counter): Promise<void> {
    await this.client.attempt("refund", [RULE_SET, toJson(context)]).catch(explain);
  }

  async reset(context: Counter, rule: "fixed" | "moving"): Promise<void> {
    await this.client.attempt("reset", [RULE_SET, toJson(context), rule]).catch(explain);
  }

  async block(context: Counter, milliseconds: number): Promise<void> {
    await this.client
      .attempt("block", [RULE_SET, toJson(context), `${milliseconds} ms`, "block"])
      .catch(explain);
  }
}

function explain(error: unknown): never {
  if (!(error instanceof RateLimitError && NOT_SET_UP.has(error.code))) throw error;
  const lines = [
    `${error.message}. To set up the store, run this as the database's owner, with your application's role:`,
    STORES_SQL,
    `SELECT rl_grant('${RULE_SET}', 'your_role', manage => true);`,
  ];
  throw new RateLimitError(lines.join("\n"), error.code, { cause: error });
}
