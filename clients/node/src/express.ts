import type { ErrorRequestHandler, Request, RequestHandler, Response } from "express";

import type { Decision } from "./decision.js";
import { Refusal } from "./errors.js";
import { checkLimit, checkRequest, type RequestLimit } from "./http.js";
import type { RateLimiter } from "./limiter.js";
import { addHeaders, applyVerdict, describeExpress, proceedIf } from "./node-http.js";

declare global {
  // eslint-disable-next-line @typescript-eslint/no-namespace -- This is how Express's types are extended.
  namespace Express {
    interface Request {
      rateLimit?: Decision;
    }
  }
}

/** Sends the response, whose status and rate-limit headers are set. */
type OnDenied = (request: Request, response: Response, decision: Decision) => unknown;

/** Middleware for an app, a router or one route. */
export function rateLimit(
  limiter: RateLimiter,
  limit: RequestLimit<Request, Response, OnDenied>,
): RequestHandler {
  checkLimit(limit);
  async function admits(request: Request, response: Response): Promise<boolean> {
    const verdict = await checkRequest(limiter, limit, request, describeExpress(request));
    applyVerdict(verdict, request, response);
    const { decision, refusal } = verdict;
    if (!refusal) return true;
    response.status(refusal.statusCode);
    if (decision && limit.onDenied) await limit.onDenied(request, response, decision);
    else response.json(refusal.body);
    return false;
  }
  // Express 4 does not catch what an async function throws.
  return (request, response, next) => proceedIf(admits(request, response), next);
}

/** Answers a refusal that a handler's own `enforce` or `reserve` throws. It goes after the routes. */
export const refusalHandler: ErrorRequestHandler = (error, _request, response, next) => {
  if (!(error instanceof Refusal) || response.headersSent) return next(error);
  addHeaders(response, error.headers);
  response.status(error.statusCode).json(error.body);
};
