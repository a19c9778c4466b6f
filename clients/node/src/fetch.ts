import type { Decision } from "./decision.js";
import { Refusal } from "./errors.js";
import { type Awaitable, checkLimit, checkRequest, normalizePath, type RequestLimit } from "./http.js";
import type { RateLimiter } from "./limiter.js";
import { withHeaders } from "./web.js";

/** A request as the handler gets it. */
export type LimitedRequest<R extends Request = Request> = R & { rateLimit?: Decision };

/** Returns the response, to which the rate-limit headers are added. */
type OnDenied<R> = (request: R, decision: Decision) => Awaitable<Response>;

/** Limits a handler from `Request` to `Response`, such as a route of Next.js. */
export function rateLimit<R extends Request = Request, Rest extends unknown[] = []>(
  limiter: RateLimiter,
  limit: RequestLimit<R, Response, OnDenied<R>>,
  handler: (request: LimitedRequest<R>, ...rest: Rest) => Awaitable<Response>,
): (request: R, ...rest: Rest) => Promise<Response> {
  checkLimit(limit);
  if (typeof handler !== "function") throw new TypeError("the third argument must be the handler to limit");
  return async (request, ...rest) => {
    // A Request has no address. The nearest proxy adds the last entry, and the client writes the others.
    const ip = request.headers.get("x-forwarded-for")?.split(",").at(-1)?.trim();
    const defaults = { ip, method: request.method, path: normalizePath(request.url) };
    const { headers, decision, refusal, finish } = await checkRequest(limiter, limit, request, defaults);
    if (decision) Object.assign(request, { rateLimit: decision });
    if (refusal) {
      const own = decision && (await limit.onDenied?.(request, decision));
      return own ? withHeaders(own, headers) : refusal.getResponse();
    }
    let response: Response | undefined;
    try {
      response = await handler(request, ...rest);
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      response = error.getResponse();
    } finally {
      await finish?.(response);
    }
    return withHeaders(response, headers);
  };
}
