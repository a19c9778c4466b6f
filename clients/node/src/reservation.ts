/** An estimate that has been charged, and what becomes of it. */

import { setTimeout as sleep } from "node:timers/promises";

import type { Client } from "./client.js";
import {
  ALLOWED_UNCHECKED,
  type Amount,
  type Decision,
  type RuleDecision,
  type Settlement,
} from "./decision.js";
import { RateLimitError, RateLimitExceeded } from "./errors.js";
import { toJson } from "./json.js";
import { checkOptions } from "./options.js";
import { MAX_DELAY } from "./time.js";

export interface ReserveOptions {
  cost?: Amount;
  /** Makes reserving safe to retry. */
  id?: string;
  /** A PostgreSQL interval. The default is "15 min". */
  ttl?: string;
}

/** In an outage that the application allows, each method gives undefined. */
export interface Reservation {
  readonly decision: Decision;
  /** Replaces the estimate, and frees the slots. Throws if it is too late to do that. */
  settle(actual?: { context?: object; cost?: Amount }): Promise<Settlement | undefined>;
  /** Gives everything back. */
  cancel(): Promise<Settlement | undefined>;
  /** Makes it last for `ttl` from now, by default as long as at first. False if it is over. */
  extend(ttl?: string): Promise<boolean | undefined>;
  /** Aborted once the reservation is found to have expired, so that another job may have its slots. */
  readonly signal: AbortSignal;
}

/** So a block keeps its slots through one renewal that fails. */
const RENEWALS_PER_TTL = 3;
/** The SQLSTATE object_not_in_prerequisite_state. */
const TOO_LATE = "55000";

interface Reserved {
  readonly decision: Decision & { readonly reservation?: string };
  /** In milliseconds. */
  readonly ttl: number;
}

interface Closed {
  readonly settlement?: Settlement;
  /** The same was sent before, so the status `repeat` means that it was taken then. */
  readonly isRetry: boolean;
}

export class OpenReservation implements Reservation {
  readonly decision: Decision;
  /** There is none if an outage let the call pass. */
  private readonly token: string | undefined;
  private readonly expiry = new AbortController();
  readonly signal = this.expiry.signal;
  private isClosed = false;
  /** The latest settlement or cancellation, which may be under way. It never rejects. */
  private closing: Promise<unknown> = Promise.resolve();
  /** The arguments that have closed it, or may have, if they got no answer. */
  private closedWith: string | undefined;

  /** Throws `RateLimitExceeded` on a denial. */
  static async reserve(client: Client, ruleSet: string, context: object, options: ReserveOptions) {
    checkOptions(options, ["cost", "id", "ttl"]);
    const { cost = 1, id, ttl = "15 min" } = options;
    const reserved = await client.attempt<Reserved>("reserve", [ruleSet, toJson(context), cost, id, ttl]);
    if (reserved && !reserved.decision.allowed) throw new RateLimitExceeded(reserved.decision);
    return new OpenReservation(client, reserved ?? { decision: ALLOWED_UNCHECKED, ttl: MAX_DELAY }, ttl);
  }

  private constructor(
    private readonly client: Client,
    private readonly reserved: Reserved,
    private readonly ttl: string,
  ) {
    this.decision = reserved.decision;
    this.token = reserved.decision.reservation;
  }

  readonly settle: Reservation["settle"] = async (actual = {}) => {
    checkOptions(actual, ["context", "cost"]);
    const { settlement, isRetry } = await this.close("settle", [toJson(actual.context ?? {}), actual.cost]);
    if (actual.context === undefined && actual.cost === undefined) return settlement;
    if (settlement?.status === "expired") {
      throw new RateLimitError(
        "the reservation has expired, so no less than its estimate is charged",
        TOO_LATE,
      );
    }
    if (settlement?.status === "repeat" && !isRetry) {
      const causes = "it was settled or cancelled, or its block has ended and freed its slots";
      throw new RateLimitError(`the reservation is closed, so its amount stands: ${causes}`, TOO_LATE);
    }
    return settlement;
  };

  readonly cancel: Reservation["cancel"] = async () => (await this.close("cancel", [])).settlement;

  readonly extend: Reservation["extend"] = async (ttl = this.ttl) => {
    if (this.token === undefined) return undefined;
    const isLive = await this.client.attempt<boolean>("extend", [this.token, ttl]);
    if (isLive === false) await this.expire();
    return isLive;
  };

  /** A shaper may have booked a slot that starts later. */
  async waitForStart(): Promise<void> {
    if (this.decision.retry_after) await sleep(Math.min(1000 * this.decision.retry_after, MAX_DELAY));
  }

  /** Runs a block, during which the reservation does not expire. */
  async run<T>(work: (reservation: Reservation) => T | Promise<T>): Promise<T> {
    const stopRenewing = this.keepRenewing();
    try {
      await this.waitForStart();
      return await work(this);
    } finally {
      stopRenewing();
      await this.closing;
      // Only closing frees slots. Without any, it stays open for a stream that outlives the block.
      if (!this.isClosed && this.decision.rules?.some(holdsSlots))
        await this.settle().catch(this.client.report);
    }
  }

  /** Returns the function that stops it. */
  private keepRenewing(): () => void {
    if (this.token === undefined) return () => {};
    const ttl = Math.min(this.reserved.ttl, MAX_DELAY);
    // In an outage nobody says that the slots are lost, but they are once the ttl has passed.
    const lapse = setTimeout(() => void this.expire(), ttl).unref();
    const renew = async () => {
      if (!this.isClosed && !this.signal.aborted && (await this.extend())) lapse.refresh();
    };
    const renewals = setInterval(() => renew().catch(this.client.report), ttl / RENEWALS_PER_TTL).unref();
    return () => {
      clearInterval(renewals);
      clearTimeout(lapse);
    };
  }

  /** A reservation that its holder has closed is not lost. */
  private async expire(): Promise<void> {
    await this.closing;
    if (!this.isClosed) this.expiry.abort(new RateLimitError("the reservation has expired", TOO_LATE));
  }

  private close(statement: "settle" | "cancel", values: unknown[]): Promise<Closed> {
    const closing = this.closing.then(async (): Promise<Closed> => {
      if (this.token === undefined) return { isRetry: false };
      const isRetry = this.closedWith === values.join();
      if (!this.isClosed) this.closedWith = values.join();
      const settlement = await this.client.attempt<Settlement>(statement, [this.token, ...values]);
      if (settlement) this.isClosed = true;
      return { settlement, isRetry };
    });
    this.closing = closing.catch(() => {});
    return closing;
  }
}

/** Of the limits that have no window, only concurrency comes free by itself. A lifetime quota never does. */
function holdsSlots({ cost, limit, window, reset_at }: RuleDecision): boolean {
  return cost > 0 && limit !== null && window === null && reset_at !== null;
}
