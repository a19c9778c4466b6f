import type { RateLimiter } from "./limiter.js";
import { Counters } from "./store.js";

/** A `rateLimit.customStorage` for Better Auth. */
export function postgresStorage(limiter: RateLimiter) {
  const counters = new Counters(limiter);
  return {
    async consume(key: string, { window, max }: { window: number; max: number }) {
      const { allowed, retry_after } = await counters.consume({
        key: `better-auth:${key}`,
        window,
        fixed: max,
      });
      return { allowed, retryAfter: allowed ? null : Math.ceil(retry_after ?? window) };
    },
  };
}
