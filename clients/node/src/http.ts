/** What the middleware of every framework has in common. */

import type { Amount, Decision, Headers } from "./decision.js";
import { RateLimitExceeded, Refusal } from "./errors.js";
import type { RateLimiter } from "./limiter.js";
import { checkOptions } from "./options.js";
import type { Reservation } from "./reservation.js";

export type Awaitable<T> = T | PromiseLike<T>;

/** The default context. */
export interface RequestContext {
  readonly ip: string | undefined;
  readonly method: string;
  readonly path: string;
}

export interface RequestLimit<Request, Response = unknown, OnDenied = unknown> {
  ruleSet: string;
  /** Builds the context. Whoever chooses its values chooses whose allowance is spent. */
  context?: (request: Request, defaults: RequestContext) => Awaitable<object>;
  cost?: Amount | ((request: Request) => Awaitable<Amount>);
  /** Lets the request through, uncounted. */
  skip?: (request: Request) => Awaitable<boolean>;
  /** The request counts while it runs, and is given back if this then says no. */
  countIf?: (response: Response, request: Request) => Awaitable<boolean>;
  /** Answers a denied request, in place of the default. */
  onDenied?: OnDenied;
}

/** What the middleware is to do with a request. */
export interface Verdict<Response> {
  readonly headers: Headers;
  /** There is none if the request was skipped, or is refused for an outage. */
  readonly decision?: Decision;
  /** The request must not be served. */
  readonly refusal?: Refusal;
  /** To be called with the response, or with nothing if there will be none. It never rejects. */
  readonly finish?: (response?: Response) => Promise<void>;
}

export function checkLimit(limit: RequestLimit<never, never>): void {
  checkOptions(limit, ["ruleSet", "context", "cost", "skip", "countIf", "onDenied"]);
  if (typeof limit.ruleSet !== "string")
    throw new TypeError('option "ruleSet" must be the name of a rule set');
  for (const name of ["context", "skip", "countIf", "onDenied"] as const) {
    if (limit[name] !== undefined && typeof limit[name] !== "function") {
      throw new TypeError(`option "${name}" must be a function`);
    }
  }
}

export async function checkRequest<Request, Response>(
  limiter: RateLimiter,
  limit: RequestLimit<Request, Response>,
  request: Request,
  defaults: RequestContext,
): Promise<Verdict<Response>> {
  const { ruleSet, countIf } = limit;
  if (limit.skip && (await limit.skip(request))) return { headers: {} };
  const context = limit.context ? await limit.context(request, defaults) : defaults;
  // An arrow function whose braces lack their parentheses returns nothing.
  if (context === undefined) throw new TypeError('option "context" must return an object');
  const cost = typeof limit.cost === "function" ? await limit.cost(request) : limit.cost;
  try {
    if (!countIf) return admit(await limiter.enforce(ruleSet, context, { cost }));
    // Counting only afterwards would let any number of parallel requests through.
    const reservation = await limiter.reserve(ruleSet, context, { cost });
    const finish = (response?: Response) => {
      const counts = () => response === undefined || countIf(response, request);
      return close(reservation, counts).catch(limiter.client.report);
    };
    return { ...admit(reservation.decision), finish };
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    const decision = error instanceof RateLimitExceeded ? error.decision : undefined;
    return { headers: error.headers, decision, refusal: error };
  }
}

function admit(decision: Decision): Verdict<unknown> {
  return { headers: decision.headers ?? {}, decision };
}

/** If asking fails, the request counts. */
async function close(reservation: Reservation, counts: () => Awaitable<boolean>): Promise<void> {
  let isCounted = true;
  try {
    isCounted = await counts();
  } finally {
    await (isCounted ? reservation.settle() : reservation.cancel());
  }
}

/**
 * One spelling for those that a router takes to be the same path, so that a rule on `path` cannot be
 * evaded. `url` may have an origin and a query.
 */
export function normalizePath(url: string): string {
  const path = url.replace(/^https?:\/\/[^/?#]*/i, "").replace(/[?#].*/s, "");
  // jsonb cannot hold a NUL.
  return `/${decode(path).replaceAll("\0", "\ufffd").split("/").filter(Boolean).join("/")}`;
}

function decode(path: string): string {
  try {
    return decodeURI(path);
  } catch {
    return path;
  }
}
