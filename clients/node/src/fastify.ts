import type { FastifyReply, FastifyRequest } from "fastify";

import type { Decision } from "./decision.js";
import { Refusal } from "./errors.js";
import { checkLimit, checkRequest, type RequestLimit } from "./http.js";
import type { RateLimiter } from "./limiter.js";
import { addHeaders, applyVerdict, describeFastify, proceedIf } from "./node-http.js";

declare module "fastify" {
  interface FastifyRequest {
    rateLimit?: Decision;
  }
}

/** Sends the reply, whose status and rate-limit headers are set. */
type OnDenied = (request: FastifyRequest, reply: FastifyReply, decision: Decision) => unknown;

/** An `onRequest` hook, or a `preHandler` one if the context needs the body. */
export function rateLimit(limiter: RateLimiter, limit: RequestLimit<FastifyRequest, FastifyReply, OnDenied>) {
  checkLimit(limit);
  async function admits(request: FastifyRequest, reply: FastifyReply): Promise<boolean> {
    const verdict = await checkRequest(limiter, limit, request, describeFastify(request));
    applyVerdict(verdict, request, reply);
    const { decision, refusal } = verdict;
    if (!refusal) return true;
    reply.code(refusal.statusCode);
    if (decision && limit.onDenied) await limit.onDenied(request, reply, decision);
    else reply.send(refusal.body);
    return false;
  }
  // After an async hook, Fastify goes on to the handler unless the reply has been written, which it
  // has not if the client left first. After this kind of hook, it goes on only when told to.
  return (request: FastifyRequest, reply: FastifyReply, done: (error?: Error) => void): void => {
    proceedIf(admits(request, reply), done);
  };
}

/** Answers a refusal that a handler's own `enforce` or `reserve` throws. For `setErrorHandler`. */
export function refusalHandler(error: unknown, _request: FastifyRequest, reply: FastifyReply): void {
  if (!(error instanceof Refusal)) throw error;
  addHeaders(reply, error.headers);
  reply.code(error.statusCode).send(error.body);
}
