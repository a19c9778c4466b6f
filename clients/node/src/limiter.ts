import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";

import { type Answer, Batcher } from "./batcher.js";
import { Database, fetchJson } from "./database.js";
import { ALLOWED_UNCHECKED, type Amount, type Decision, type Settlement } from "./decision.js";
import { Denials } from "./denials.js";
import { RateLimitError, RateLimitExceeded, RateLimitUnavailable } from "./errors.js";

export interface LimiterOptions {
  /** Milliseconds that a call may take, connecting included. The default is 1,000. */
  timeout?: number;
  /** Allows calls while the database is down or slow. Other errors are still thrown. */
  allowWhenUnavailable?: boolean;
  /** Hears of outages and failed clean-ups, at most once a second. The default logs them. */
  onError?: (error: unknown) => void;
  /** The extension's schema, if it is not on the role's `search_path`. */
  schema?: string;
  /** Whether decisions leave out `rules`, which is faster. The default is true. */
  brief?: boolean;
}

export interface CallOptions {
  cost?: Amount;
  /** Adds the HTTP headers to the decision. */
  headers?: boolean;
  /** Lets a shaper allow the call for later. The caller must then wait for `retry_after`. */
  book?: boolean;
  /** Decides in this client's open transaction, so that its rollback gives the charge back. */
  transaction?: pg.ClientBase;
}

export interface ReserveOptions {
  cost?: Amount;
  /** Makes reserving safe to retry. */
  id?: string;
  /** A PostgreSQL interval. The default is "15 min". */
  ttl?: string;
}

export interface Reservation {
  readonly decision: Decision;
  /** Replaces the estimate. Gives undefined if an outage was allowed to pass. */
  settle(actual: { context?: object; cost?: Amount }): Promise<Settlement | undefined>;
}

const OWN_POOL_SIZE = 4;
const REPORT_INTERVAL = 1000;

export class RateLimiter {
  private readonly ownPool?: pg.Pool;
  private readonly database: Database;
  private readonly batcher: Batcher;
  private readonly denials = new Denials();
  private readonly sql: Record<"batch" | "reserve" | "settle" | "cancel", string>;
  private reportedAt = -Infinity;

  /** `connection` is a URL or settings for a pool of its own, or a pool to borrow from. */
  constructor(
    connection: string | pg.PoolConfig | pg.Pool = {},
    private readonly options: LimiterOptions = {},
  ) {
    const { timeout = 1000, schema, brief = true } = options;
    if (!(timeout > 0 && timeout < 2 ** 31)) {
      throw new RangeError("timeout must be a positive number of milliseconds");
    }
    const given = typeof connection === "string" ? { connectionString: connection } : connection;
    const defaults = { max: OWN_POOL_SIZE, connectionTimeoutMillis: timeout, allowExitOnIdle: true };
    const pool = "connect" in given ? given : (this.ownPool = new pg.Pool({ ...defaults, ...given }));
    // With no listener, an idle connection that the server closes would end the process.
    pool.on("error", (error) => this.report(new RateLimitUnavailable(error.message)));

    const prefix = schema === undefined ? "" : `${pg.escapeIdentifier(schema)}.`;
    this.sql = {
      batch: `SELECT ${prefix}rl_batch_text($1, ${brief ? "true" : "false"})`,
      reserve: `SELECT jsonb_set(decision, '{headers}', ${prefix}rl_headers(decision))::text
                FROM ${prefix}rl_reserve($1, $2, $3, $4, $5) AS decision`,
      settle: `SELECT ${prefix}rl_settle($1, $2, $3)::text`,
      cancel: `SELECT ${prefix}rl_cancel($1)::text`,
    };
    this.database = new Database(pool, timeout);
    this.batcher = new Batcher(this.database, this.sql.batch);
  }

  /** Charges the call if every rule allows it, and returns the decision either way. */
  async consume(ruleSet: string, context: object = {}, options: CallOptions = {}): Promise<Decision> {
    const { transaction } = options;
    const call = toCall(ruleSet, context, options);
    if (transaction) {
      const [answer] = await fetchJson<[Answer]>(transaction, this.sql.batch, [JSON.stringify([call])]);
      return toDecision(answer);
    }
    const now = performance.now();
    const denial = this.denials.get(call, now);
    if (denial) return denial;
    try {
      const decision = toDecision(await this.batcher.submit(call, now));
      if (!decision.allowed) this.denials.add(call, decision, now);
      return decision;
    } catch (error) {
      this.tolerate(error);
      return ALLOWED_UNCHECKED;
    }
  }

  /** Like `consume`, but a denial throws `RateLimitExceeded`. */
  async enforce(ruleSet: string, context: object = {}, options: CallOptions = {}): Promise<Decision> {
    const decision = await this.consume(ruleSet, context, { headers: true, ...options });
    if (!decision.allowed) throw new RateLimitExceeded(decision);
    return decision;
  }

  /**
   * Reserves an estimate and runs `work`, or throws `RateLimitExceeded`. If `work` throws before it
   * has settled, the reservation is cancelled. If it returns without settling, the estimate stands.
   */
  async reserve<T>(
    ruleSet: string,
    context: object,
    { cost = 1, id, ttl = "15 min" }: ReserveOptions,
    work: (reservation: Reservation) => T | Promise<T>,
  ): Promise<T> {
    const values = [ruleSet, toJson(context), cost, id, ttl];
    const decision = await this.query<Decision & { reservation?: string }>(this.sql.reserve, values);
    if (!decision) return work({ decision: ALLOWED_UNCHECKED, settle: async () => undefined });
    if (!decision.allowed) throw new RateLimitExceeded(decision);

    // Once settling has been tried the work is done, so even a failure must not make it free.
    let open = true;
    const settle: Reservation["settle"] = async (actual) => {
      open = false;
      const values = [decision.reservation, toJson(actual.context ?? {}), actual.cost];
      return this.query<Settlement>(this.sql.settle, values);
    };
    const report = (error: unknown) => this.report(error);
    try {
      // A shaper may have booked a slot that starts later.
      if (decision.retry_after) await sleep(1000 * decision.retry_after);
      const result = await work({ decision, settle });
      if (open) await settle({}).catch(report);
      return result;
    } catch (error) {
      if (open) await this.query(this.sql.cancel, [decision.reservation]).catch(report);
      throw error;
    }
  }

  /** Lets waiting calls finish, and closes the limiter's own pool. A borrowed one stays open. */
  async close(): Promise<void> {
    await this.batcher.drain();
    await this.ownPool?.end();
  }

  private async query<T>(statement: string, values: unknown[]): Promise<T | undefined> {
    try {
      return await this.database.query<T>(statement, values);
    } catch (error) {
      this.tolerate(error);
      return undefined;
    }
  }

  /** Throws the error again, unless it is an outage that the application allows. */
  private tolerate(error: unknown): void {
    if (!(error instanceof RateLimitUnavailable)) throw error;
    this.report(error);
    if (!this.options.allowWhenUnavailable) throw error;
  }

  private report(error: unknown): void {
    const now = performance.now();
    if (now - this.reportedAt < REPORT_INTERVAL) return;
    this.reportedAt = now;
    (this.options.onError ?? console.error)(error);
  }
}

function toDecision(answer: Answer): Decision {
  if ("error" in answer) throw new RateLimitError(answer.error, answer.code);
  return answer;
}

/** A call for `rl_batch`, in ASCII, which the encoding of every database can hold. */
function toCall(ruleSet: string, context: object, { cost, headers, book = false }: CallOptions): string {
  const escape = (unit: string) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return toJson({ rule_set: ruleSet, context, cost, headers, book }).replace(/[\u0080-\uffff]/g, escape);
}

function toJson(value: unknown): string {
  try {
    return JSON.stringify(value);
  } catch {
    // A replacer is slow, so only a value with a bigint in it pays for one.
    return JSON.stringify(value, (_, member: unknown) => {
      if (typeof member !== "bigint") return member;
      return Number.isSafeInteger(Number(member)) ? Number(member) : String(member);
    });
  }
}
