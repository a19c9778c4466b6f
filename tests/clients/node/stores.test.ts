/** An application that changes only its store gives the same answers. */

import assert from "node:assert/strict";
import type { Server } from "node:http";
import { test, type TestContext } from "node:test";
import { ThrottlerStorageService } from "@nestjs/throttler";
import pg from "pg";
import { type RateLimiter, type RateLimitError, STORES_SQL } from "pg-rate-limit";
import { postgresStorage } from "pg-rate-limit/better-auth";
import { PostgresStore } from "pg-rate-limit/express-rate-limit";
import { PostgresThrottlerStorage } from "pg-rate-limit/throttler";

import { expressRateLimit, type Throttler, throttler } from "./other-limiters.js";
import { admin, clientOf, directUrl, grantee, open, user } from "./support.js";

const T0 = Date.parse("2040-01-01T00:00:00Z");

/** Makes each request, at so many seconds, to the application on its own store and on ours. Returns the statuses. */
async function compare(
  t: TestContext,
  serve: (limiter?: RateLimiter) => Promise<Server>,
  requests: (number | [number, string])[],
) {
  await admin.query(STORES_SQL);
  // With one connection, the clock can be set, and a decrement is done before the next request.
  const pool = new pg.Pool({ connectionString: directUrl, max: 1, idleTimeoutMillis: 0 });
  const clients = [await clientOf(t, await serve()), await clientOf(t, await serve(open(t, {}, pool)))];
  t.after(() => pool.end());
  let now = T0;
  t.mock.method(Date, "now", () => now);
  const statuses = [];
  for (const request of requests) {
    const [seconds, path] = typeof request === "number" ? [request, "/"] : request;
    now = T0 + 1000 * seconds;
    await pool.query("SELECT set_config('rate_limit.now', $1, false)", [new Date(now).toISOString()]);
    const answers = [];
    for (const get of clients) {
      const response = await get(path);
      const headers = { ...Object.fromEntries(response.headers), date: "" };
      answers.push({ status: response.status, headers, body: await response.text() });
    }
    assert.deepEqual(answers[1], answers[0], `at ${seconds} s`);
    statuses.push(answers[0].status);
  }
  return statuses;
}

test("without the rule set or a grant, each store's error says what to run, and that works", async (t) => {
  const { role, url } = await grantee();
  for (const limiter of [open(t), open(t, {}, url)]) {
    const calls = [
      () => new PostgresStore(limiter, { prefix: "a" }).increment(user),
      () => new PostgresThrottlerStorage(limiter).increment(user, 1000, 0, 1000, "default"),
      () => postgresStorage(limiter).consume(user, { window: 1, max: 1 }),
    ];
    const errors = await Promise.all(
      calls.map((call) =>
        call().then(
          () => assert.fail("no error"),
          (error: RateLimitError) => error.message,
        ),
      ),
    );
    for (const message of errors) assert.ok(message.includes(STORES_SQL), message);
    await admin.query(errors[0].slice(errors[0].indexOf("SELECT")).replace("your_role", role));
    for (const call of calls) await call();
    await admin.query("SELECT rl_drop('stores')");
  }
});

test("express-rate-limit: two limits, through a window's end", async (t) => {
  const limits = [
    { windowMs: 60_000, limit: 4, standardHeaders: "draft-7" as const, legacyHeaders: false },
    { windowMs: 60_000, limit: 2 },
  ];
  const serve = async (limiter?: RateLimiter) => (await expressRateLimit(limiter, limits)).server;
  assert.deepEqual(
    await compare(t, serve, [0.5, 10, 20, 30, 60.4, 60.5, 61, 62]),
    [200, 200, 429, 429, 429, 200, 200, 429],
  );
});

test("express-rate-limit: skipSuccessfulRequests", async (t) => {
  const serve = async (limiter?: RateLimiter) =>
    (await expressRateLimit(limiter, [{ limit: 2, skipSuccessfulRequests: true }])).server;
  const statuses = await compare(t, serve, [[0, "/fail"], 1, 2, 3, [4, "/fail"], 5, 61]);
  assert.deepEqual(statuses, [500, 200, 200, 200, 500, 429, 200]);
});

test("express-rate-limit: getKey and resetKey, and a prefix is required", async (t) => {
  const limiter = open(t);
  const {
    server,
    middleware: [limit],
  } = await expressRateLimit(limiter, [{ limit: 1 }]);
  const get = await clientOf(t, server);
  assert.equal(await limit.getKey(user), undefined);
  assert.deepEqual(
    [(await get()).status, (await get()).status, (await limit.getKey(user))?.totalHits],
    [200, 429, 2],
  );
  await limit.resetKey(user);
  assert.equal((await get()).status, 200);
  assert.throws(() => new PostgresStore(limiter, {} as never), /"prefix" is required/);
});

test("an outage fails a store's call, unless it is allowed", async (t) => {
  const down = "postgresql://postgres@%2Fnonexistent/postgres";
  for (const allowWhenUnavailable of [false, true]) {
    const limiter = open(t, { allowWhenUnavailable }, down);
    for (const server of [
      (await expressRateLimit(limiter, [{}])).server,
      await throttler(limiter, [{ ttl: 1000, limit: 1 }]),
    ]) {
      assert.equal((await (await clientOf(t, server))()).status, allowWhenUnavailable ? 200 : 503);
    }
  }
});

const compareThrottlers = (t: TestContext, throttlers: Throttler[], requests: number[]) =>
  compare(t, (limiter) => throttler(limiter, throttlers), requests);

test("@nestjs/throttler: a block as long as the ttl, and a second throttler", async (t) => {
  const throttlers = [
    { name: "long", ttl: 3_600_000, limit: 100 },
    { ttl: 60_000, limit: 2 },
  ];
  assert.deepEqual(
    await compareThrottlers(t, throttlers, [0, 10, 20, 50, 79, 81, 82, 83]),
    [200, 200, 429, 429, 429, 200, 200, 429],
  );
});

test("@nestjs/throttler: after a short block, a key starts afresh", async (t) => {
  const throttlers = [{ ttl: 60_000, limit: 2, blockDuration: 5000 }];
  assert.deepEqual(
    await compareThrottlers(t, throttlers, [0, 1, 2, 6, 8, 9, 10]),
    [200, 200, 429, 429, 200, 200, 429],
  );
});

// The oldest version forgets a hit by a timer, which setting the clock does not fire.
const skip = !("pruneExpiredHits" in ThrottlerStorageService.prototype);

test("@nestjs/throttler: with no block, hits leave one by one", { skip }, async (t) => {
  const throttlers = [{ ttl: 60_000, limit: 2, blockDuration: 0 }];
  assert.deepEqual(
    await compareThrottlers(t, throttlers, [0, 30, 45, 61, 62, 91]),
    [200, 200, 429, 200, 429, 200],
  );
});
