import type { Decision } from "./decision.js";
import type { RateLimiter } from "./limiter.js";
import { checkOptions } from "./options.js";
import { type Counter, Counters, hitCounter, timeToReset, used } from "./store.js";

interface Hits {
  totalHits: number;
  resetTime: Date;
}

/** A `store` for express-rate-limit. */
export class PostgresStore {
  readonly prefix: string;
  private readonly counters: Counters;
  private windowMs = 60_000;

  /** Stores with the same `prefix` share their counts, so each limit needs its own. */
  constructor(limiter: RateLimiter, options: { prefix: string }) {
    this.counters = new Counters(limiter);
    if (typeof options?.prefix !== "string") {
      throw new TypeError(
        'option "prefix" is required: a name for this limit, which keeps its counts from those of others',
      );
    }
    checkOptions(options, ["prefix"]);
    this.prefix = options.prefix;
  }

  init({ windowMs }: { windowMs: number }): void {
    this.windowMs = windowMs;
  }

  async increment(key: string): Promise<Hits> {
    return toHits(await this.counters.consume(this.counter(key)));
  }

  async get(key: string): Promise<Hits | undefined> {
    const decision = await this.counters.consume(this.counter(key), 0);
    return decision.unavailable || used(decision) === 0 ? undefined : toHits(decision);
  }

  decrement(key: string): Promise<void> {
    return this.counters.refund(this.counter(key));
  }

  resetKey(key: string): Promise<void> {
    return this.counters.reset(this.counter(key), "fixed");
  }

  /** The prefix is escaped, so that no key of one store can spell that of another. */
  private counter(key: string): Counter {
    return hitCounter(`express:${encodeURIComponent(this.prefix)}:${key}`, this.windowMs);
  }
}

function toHits(decision: Decision): Hits {
  return { totalHits: used(decision), resetTime: new Date(Date.now() + (timeToReset(decision) ?? 0)) };
}
