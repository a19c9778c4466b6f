import type { ClientBase } from "pg";

import { Client, type LimiterOptions } from "./client.js";
import type { Connection } from "./connections.js";
import { ALLOWED_UNCHECKED, type Amount, type Decision, type Usage } from "./decision.js";
import { Denials } from "./denials.js";
import { RateLimitExceeded } from "./errors.js";
import { toJson } from "./json.js";
import { checkOptions } from "./options.js";
import { OpenReservation, type Reservation, type ReserveOptions } from "./reservation.js";

export interface CallOptions {
  cost?: Amount;
  /** Adds the HTTP headers to the decision. */
  headers?: boolean;
  /** Lets a shaper allow the call for later. The caller must then wait for `retry_after`. */
  book?: boolean;
  /** Decides in this client's open transaction, so that its rollback gives the charge back. */
  transaction?: ClientBase;
}

export interface ChargeOptions extends Pick<CallOptions, "cost" | "transaction"> {
  /** Another charge with the same one, on the same keys within 35 days, charges nothing. */
  id?: string;
  /** When the work was done. A calendar quota charges the period that this is in. */
  at?: Date;
}

const CALL_OPTIONS = ["cost", "headers", "book", "transaction"] as const;

export class RateLimiter {
  /** @internal */
  readonly client: Client;
  private readonly denials = new Denials();

  /** `connection` is a URL or settings for a pool of its own, or a pool to borrow from. */
  constructor(connection: Connection = {}, options: LimiterOptions = {}) {
    this.client = new Client(connection, options);
  }

  /** Charges the call if every rule allows it, and returns the decision either way. */
  async consume(ruleSet: string, context: object = {}, options: CallOptions = {}): Promise<Decision> {
    checkOptions(options, CALL_OPTIONS);
    const { cost, headers, book = false, transaction } = options;
    const call = toJson({ rule_set: ruleSet, context, cost, headers, book });
    if (transaction) return this.client.decideIn(transaction, call);
    const now = performance.now();
    const denial = this.denials.get(call, now);
    if (denial) return denial;
    const decision = await this.client.decide(call, now);
    if (!decision.allowed) this.denials.add(call, decision, now);
    return decision;
  }

  /** Like `consume`, but a denial throws `RateLimitExceeded`. */
  async enforce(ruleSet: string, context: object = {}, options: CallOptions = {}): Promise<Decision> {
    checkOptions(options, CALL_OPTIONS);
    const decision = await this.consume(ruleSet, context, { headers: true, ...options });
    if (!decision.allowed) throw new RateLimitExceeded(decision);
    return decision;
  }

  /** The decision that `consume` would make. It charges nothing. */
  async peek(ruleSet: string, context: object = {}, options: { cost?: Amount } = {}): Promise<Decision> {
    checkOptions(options, ["cost"]);
    const { cost = 1 } = options;
    return (
      (await this.client.attempt<Decision>("peek", [ruleSet, toJson(context), cost])) ?? ALLOWED_UNCHECKED
    );
  }

  /** Charges for work that is done, even past the limit. An outage always throws, so that no charge is lost unseen. */
  async charge(ruleSet: string, context: object = {}, options: ChargeOptions = {}): Promise<Decision> {
    checkOptions(options, ["cost", "id", "at", "transaction"]);
    const { cost = 1, id, at, transaction } = options;
    return this.client.require("charge", [ruleSet, toJson(context), cost, id, at], transaction);
  }

  /** Clears the key's usage and blocks, and returns how many it cleared. It needs a `manage` grant. */
  async reset(ruleSet: string, context: object, options: { rule?: string } = {}): Promise<number> {
    checkOptions(options, ["rule"]);
    const cleared = await this.client.require<number>("reset", [ruleSet, toJson(context), options.rule]);
    this.denials.clear();
    return cleared;
  }

  /** A row for each rule whose key the context supplies. */
  async usage(ruleSet: string, context: object): Promise<Usage[]> {
    return this.client.require("usage", [ruleSet, toJson(context)]);
  }

  /** Reserves an estimate, or throws `RateLimitExceeded`. It stands unless it is settled or cancelled. */
  reserve(ruleSet: string, context?: object, options?: ReserveOptions): Promise<Reservation>;
  /** The same, and runs `work`. Its slots are renewed while it runs, and freed however it ends. */
  reserve<T>(
    ruleSet: string,
    context: object,
    options: ReserveOptions,
    work: (reservation: Reservation) => T | Promise<T>,
  ): Promise<T>;
  async reserve(
    ruleSet: string,
    context: object = {},
    options: ReserveOptions = {},
    work?: (reservation: Reservation) => unknown,
  ): Promise<unknown> {
    const reservation = await OpenReservation.reserve(this.client, ruleSet, context, options);
    if (work) return reservation.run(work);
    await reservation.waitForStart();
    return reservation;
  }

  /** Lets waiting calls finish, and closes the limiter's own pool. A borrowed one stays open. */
  close(): Promise<void> {
    return this.client.close();
  }
}
