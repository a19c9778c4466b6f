import type { RateLimiter } from "./limiter.js";
import { type Counter, Counters, hitCounter, timeToReset, used } from "./store.js";

interface Hits {
  totalHits: number;
  /** In seconds, as is `timeToBlockExpire`. */
  timeToExpire: number;
  isBlocked: boolean;
  timeToBlockExpire: number;
}

/**
 * A `storage` for @nestjs/throttler. Like that package's own, it counts the hits of the last `ttl`,
 * reports the end of a fixed window, and lets a key start afresh after a block.
 */
export class PostgresThrottlerStorage {
  private readonly counters: Counters;

  constructor(limiter: RateLimiter) {
    this.counters = new Counters(limiter);
  }

  /** `ttl` and `blockDuration` are in milliseconds. */
  async increment(
    tracked: string,
    ttl: number,
    limit: number,
    blockDuration: number,
    name: string,
  ): Promise<Hits> {
    const key = `throttler:${encodeURIComponent(name)}:${tracked}`;
    const log: Counter = { key, window: ttl / 1000, moving: limit, block: true };
    const [decision, window] = await Promise.all([
      this.counters.consume(log),
      this.counters.consume(hitCounter(key, ttl)),
    ]);
    const timeToExpire = Math.ceil((timeToReset(window) ?? ttl) / 1000);
    if (decision.allowed)
      return { totalHits: used(decision), timeToExpire, isBlocked: false, timeToBlockExpire: 0 };

    let wait = decision.retry_after ?? timeToExpire;
    if (decision.reason === "limit" && blockDuration > 0) {
      // In this order, no call can pass between the two.
      await this.counters.block(log, blockDuration);
      await this.counters.reset(log, "moving");
      wait = blockDuration / 1000;
    }
    return { totalHits: limit + 1, timeToExpire, isBlocked: true, timeToBlockExpire: Math.ceil(wait) };
  }
}
