/** What the extension answers, under the names that it uses. Instants are ISO 8601 text. */

/** A string keeps digits that a number would lose. */
export type Amount = number | bigint | string;

export type Headers = Readonly<Record<string, string>>;

export interface RuleDecision {
  readonly name: string;
  readonly key: string;
  readonly allowed: boolean;
  readonly cost: number;
  readonly limit: number | null;
  readonly used: number | null;
  readonly remaining: number | null;
  readonly window: number | null;
  readonly refill_at: string | null;
  readonly reset_at: string | null;
  readonly available_at: string | null;
  readonly mode?: "shadow";
}

export interface Decision {
  readonly allowed: boolean;
  readonly failed_rule: string | null;
  readonly reason: string | null;
  readonly limit: number | null;
  readonly remaining: number | null;
  readonly reset_at: string | null;
  readonly available_at: string | null;
  /** In seconds. Null means never. */
  readonly retry_after: number | null;
  /** Left out by `consume` and `enforce` if the limiter is `brief`. */
  readonly rules?: readonly RuleDecision[];
  /** Present if the call asked for them. */
  readonly headers?: Headers;
  /** Present if `charge` was given an `id`. True if that had been charged before, so nothing was now. */
  readonly repeat?: boolean;
  /** The database gave no answer, and the application has chosen to allow such calls. */
  readonly unavailable?: true;
}

export interface Settlement {
  readonly status: "settled" | "cancelled" | "repeat" | "expired";
}

/** A row of `rl_usage`. */
export interface Usage {
  readonly rule: string;
  readonly key: string;
  readonly limit: number | null;
  readonly used: number | null;
  readonly remaining: number | null;
  readonly credit: number | null;
  readonly reset_at: string | null;
  readonly blocked_until: string | null;
  readonly denied: number;
  readonly last_denied_at: string | null;
  readonly override: object | null;
}

export const ALLOWED_UNCHECKED: Decision = Object.freeze({
  allowed: true,
  failed_rule: null,
  reason: null,
  limit: null,
  remaining: null,
  reset_at: null,
  available_at: null,
  retry_after: 0,
  unavailable: true,
});
