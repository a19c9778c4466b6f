/** An application in a process of its own, which admits 100 requests of a user. Usage: app.js KIND DATABASE_URL */

import type { AddressInfo } from "node:net";
import { RateLimiter } from "pg-rate-limit";

import { frameworks, HOST } from "./frameworks.js";
import { expressRateLimit, throttler } from "./other-limiters.js";

const [kind, url] = process.argv.slice(2);
const limiter = new RateLimiter(url, { timeout: 20_000, onError: () => {} });
const limit = 100;

const servers = {
  middleware: () =>
    frameworks.express(limiter, {
      limit: { ruleSet: "thousand", cost: 10 },
      routes: { "/": { handle: () => ({ body: "ok" }) } },
    }),
  "express-rate-limit": async () => (await expressRateLimit(limiter, [{ windowMs: 60_000, limit }])).server,
  throttler: () => throttler(limiter, [{ ttl: 60_000, limit }]),
};

const { port } = (await servers[kind as keyof typeof servers]()).address() as AddressInfo;
console.log(`http://${HOST}:${port}`);
