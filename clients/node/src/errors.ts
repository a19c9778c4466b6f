import type { Decision, Headers } from "./decision.js";

/** The database refused the call itself: an unknown rule set, a bad context, no grant. */
export class RateLimitError extends Error {
  override name = "RateLimitError";

  constructor(
    message: string,
    /** The SQLSTATE. */
    readonly code: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

/** An error that is also an HTTP response, in the forms that the frameworks' handlers look for. */
export class Refusal extends Error {
  /** With `status`, the form of the package http-errors. */
  readonly expose = true;

  constructor(
    readonly statusCode: 429 | 503,
    readonly headers: Headers,
    readonly body: { readonly message: string; readonly [key: string]: unknown },
    options?: ErrorOptions,
  ) {
    super(body.message, options);
  }

  get status(): number {
    return this.statusCode;
  }

  getResponse(): Response {
    return Response.json(this.body, { status: this.statusCode, headers: this.headers });
  }
}

/** A rule denied the call. */
export class RateLimitExceeded extends Refusal {
  override name = "RateLimitExceeded";

  constructor(readonly decision: Decision) {
    const { failed_rule, retry_after, headers = {} } = decision;
    super(429, headers, { message: "rate limit exceeded", failed_rule, retry_after });
  }
}

/** The database is down, or did not answer in time. */
export class RateLimitUnavailable extends Refusal {
  override name = "RateLimitUnavailable";

  constructor(cause: unknown) {
    super(503, { "Retry-After": "1" }, { message: "rate limiter unavailable" }, { cause });
  }
}

export function timedOut(milliseconds: number): RateLimitUnavailable {
  return new RateLimitUnavailable(new Error(`no answer within ${milliseconds} ms`));
}
