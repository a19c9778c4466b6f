/** Uses each entry point, as a project that compiles to CommonJS does. */

import { RateLimiter } from "pg-rate-limit";
import { postgresStorage } from "pg-rate-limit/better-auth";
import { rateLimit as forExpress } from "pg-rate-limit/express";
import { PostgresStore } from "pg-rate-limit/express-rate-limit";
import { rateLimit as forFastify } from "pg-rate-limit/fastify";
import { rateLimit as forFetch } from "pg-rate-limit/fetch";
import { rateLimit as forHono } from "pg-rate-limit/hono";
import { RateLimitGuard } from "pg-rate-limit/nestjs";
import { PostgresThrottlerStorage } from "pg-rate-limit/throttler";

export const limiter = new RateLimiter(process.env.DATABASE_URL, { timeout: 20_000 });
const ruleSet = "three";

export const made = [
  forExpress(limiter, { ruleSet, context: (request) => ({ user: request.get("x-user") }) }),
  forFastify(limiter, { ruleSet, countIf: (reply) => reply.statusCode >= 400 }),
  forFetch(limiter, { ruleSet }, (request) => new Response(String(request.rateLimit?.remaining))),
  forHono(limiter, { ruleSet, skip: (c) => c.req.path === "/health" }),
  new RateLimitGuard(limiter, { ruleSet }),
  new PostgresStore(limiter, { prefix: "api" }),
  new PostgresThrottlerStorage(limiter),
  postgresStorage(limiter),
];
