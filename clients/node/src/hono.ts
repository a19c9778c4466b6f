import type { IncomingMessage } from "node:http";
import type { Context, Env, MiddlewareHandler } from "hono";

import type { Decision } from "./decision.js";
import { type Awaitable, checkLimit, checkRequest, normalizePath, type RequestLimit } from "./http.js";
import type { RateLimiter } from "./limiter.js";
import { withHeaders } from "./web.js";

declare module "hono" {
  interface ContextVariableMap {
    rateLimit?: Decision;
  }
}

/** Returns the response, to which the rate-limit headers are added. The context's status is 429. */
type OnDenied<E extends Env> = (c: Context<E>, decision: Decision) => Awaitable<Response>;

/** Middleware for an app or one route. */
export function rateLimit<E extends Env = Env>(
  limiter: RateLimiter,
  limit: RequestLimit<Context<E>, Response, OnDenied<E>>,
): MiddlewareHandler<E> {
  checkLimit(limit);
  return async (c, next) => {
    // As @hono/node-server gives it.
    const ip = (c.env as { incoming?: IncomingMessage } | undefined)?.incoming?.socket.remoteAddress;
    const defaults = { ip, method: c.req.method, path: normalizePath(c.req.url) };
    const { headers, decision, refusal, finish } = await checkRequest(limiter, limit, c, defaults);
    if (decision) c.set("rateLimit", decision);
    if (refusal) {
      c.status(refusal.statusCode);
      const own = decision && (await limit.onDenied?.(c, decision));
      return withHeaders(own ?? c.json(refusal.body), headers);
    }
    try {
      await next();
    } finally {
      await finish?.(c.finalized ? c.res : undefined);
    }
    // Afterwards, since a handler may return a Response of its own.
    if (!c.finalized) return;
    const response = withHeaders(c.res, headers);
    // Otherwise Hono would copy the old headers over the new.
    c.res = undefined;
    c.res = response;
  };
}
