/** The limiter's calls, its batches and its memory of denials. */

import assert from "node:assert/strict";
import { beforeEach, test } from "node:test";
import pg from "pg";
import { type ChargeOptions, RateLimiter, RateLimitExceeded, RateLimitUnavailable } from "pg-rate-limit";

import { admin, directUrl, eventually, left, one, open, url, user } from "./support.js";

beforeEach(() => admin.query("TRUNCATE spy.batches"));

const batches = () => one("SELECT coalesce(json_agg(size ORDER BY id), '[]') FROM spy.batches");

test("takes floats, UUIDs, bigints and nested objects as they are", async (t) => {
  const limiter = open(t, { brief: false });
  const float = await limiter.consume("three", { user }, { cost: 0.1 });
  assert.deepEqual([float.remaining, float.rules?.[0].key], [2.9, user]);
  const nested = await limiter.consume("priced", { user: { id: 2n ** 63n }, price: 1n, at: new Date() });
  assert.deepEqual([nested.remaining, nested.rules?.[0].key], [1, "9223372036854775808"]);
});

test("text outside ASCII arrives as it is", async (t) => {
  const name = `${user} é 漢 😀 "`;
  const { rules } = await open(t, { brief: false }).consume("three", { user: name });
  assert.equal(rules?.[0].key, await one("SELECT rl_peek('three', $1) #>> '{rules,0,key}'", { user: name }));
  assert.equal(await one("SELECT rl_peek('three', $1) -> 'remaining'", { user: name }), 2);
});

test("peeks, charges past the limit, shows the usage and resets", async (t) => {
  const limiter = open(t);
  const peeked = await limiter.peek("three", { user }, { cost: 2 });
  assert.deepEqual([peeked.allowed, peeked.remaining, peeked.headers?.["X-RateLimit-Limit"]], [true, 3, "3"]);
  assert.equal((await limiter.charge("three", { user }, { cost: 4.5 })).remaining, 0);
  const usage = await limiter.usage("three", { user });
  assert.deepEqual(
    usage.map(({ rule, limit, used }) => [rule, limit, used]),
    [["three", 3, 4.5]],
  );
  assert.equal((await limiter.consume("three", { user })).allowed, false);
  assert.equal(await limiter.reset("three", { user }), 1);
  assert.equal((await limiter.consume("three", { user })).remaining, 2);
});

test("charges once for each id, and in the period in which the work was done", async (t) => {
  const limiter = open(t);
  const charge = async (options: ChargeOptions) => {
    const { repeat, remaining } = await limiter.charge("monthly", { user }, options);
    return [repeat, remaining];
  };
  assert.deepEqual(await charge({ cost: 2, id: "job" }), [false, 8]);
  assert.deepEqual(await charge({ cost: 2, id: "job" }), [true, 8]);
  assert.deepEqual(await charge({ cost: 5, at: new Date("2039-12-31T23:59:59Z") }), [undefined, 8]);
  const history = "SELECT json_agg(used ORDER BY period_start) FROM rl_history('monthly', $1)";
  assert.deepEqual(await one(history, { user }), [5, 2]);
});

test("an unknown option is an error", async (t) => {
  const limiter = open(t);
  const unknown = { message: /^unknown option "price" \(known: .*cost/ };
  for (const method of ["consume", "enforce", "peek", "charge", "reserve"] as const) {
    await assert.rejects(limiter[method]("three", { user }, { price: 2 } as never), unknown);
    await assert.rejects(limiter[method]("three", { user }, 2 as never), /options must be an object/);
  }
  assert.throws(() => new RateLimiter(url, { failOpen: true } as never), /unknown option "failOpen"/);
  assert.equal(await left("three"), 3);
});

test("sends a lone call alone, and concurrent ones together", async (t) => {
  const limiter = open(t, { schema: "spy" });
  await limiter.consume("thousand", { user });
  const all = await Promise.all(Array.from({ length: 100 }, () => limiter.consume("thousand", { user })));
  assert.equal(new Set(all.map((decision) => decision.remaining)).size, 100);
  assert.deepEqual(await batches(), [1, 50, 50]);
});

test("a bad call fails alone, and is never allowed", async (t) => {
  const limiter = open(t, { allowWhenUnavailable: true });
  const users = [user, "\0", user, undefined, "\ud800", user];
  const outcomes = users.map((user) =>
    limiter.consume("three", { user }).then(
      (decision) => decision.remaining,
      (error) => error.code,
    ),
  );
  assert.deepEqual(await Promise.all(outcomes), [2, "22023", 1, "22023", "22023", 0]);
  const missing = { code: "3F000", message: /Create or update the extension/ };
  await assert.rejects(open(t, { schema: "nope" }).consume("three"), missing);
});

test("a call that nests too deeply for the server fails alone", async (t) => {
  const limiter = open(t, {}, `${directUrl}?options=${encodeURIComponent("-c max_stack_depth=100kB")}`);
  const outcomes = [200, 2500, 0].map((depth) => {
    const nested = JSON.parse(`${"[".repeat(depth)}0${"]".repeat(depth)}`);
    return limiter.consume("three", { user, nested }).then(
      (decision) => decision.remaining,
      (error) => error.name,
    );
  });
  assert.deepEqual(await Promise.all(outcomes), [2, "RateLimitError", 1]);
});

test("remembers a denial of the same call, for a second or until it ends", async (t) => {
  const limiter = open(t, { schema: "spy" });
  let now = 0;
  t.mock.method(performance, "now", () => now);
  const sent = async (ruleSet: string, at: number, cost = 1) => {
    const before = (await batches()).length;
    now = at;
    await limiter.consume(ruleSet, { user }, { cost });
    return (await batches()).length - before;
  };
  const results = [];
  for (const at of [0, 0, 999, 1000]) results.push(await sent("once", at));
  for (const at of [2000, 2000, 2000.5, 2001]) results.push(await sent("brief", at));
  assert.deepEqual(results, [1, 1, 0, 1, 1, 1, 0, 1]);
  assert.equal(await sent("once", 1001, 0), 1);
});

test("books a shaper's future slot only when asked to", async (t) => {
  const limiter = open(t);
  await limiter.enforce("shaped", { user });
  await assert.rejects(limiter.enforce("shaped", { user }), RateLimitExceeded);
  const booked = await limiter.consume("shaped", { user }, { book: true });
  assert.deepEqual([booked.allowed, booked.retry_after], [true, 0.01]);
});

test("only the caller's own transaction gives a charge back", async (t) => {
  const pool = new pg.Pool({ connectionString: url });
  const limiter = open(t, {}, pool);
  const transaction = await pool.connect();
  await transaction.query("BEGIN");
  await limiter.enforce("three", { user });
  await limiter.enforce("three", { user }, { transaction, cost: 2 });
  await assert.rejects(limiter.enforce("three", { user }, { transaction }), RateLimitExceeded);
  await transaction.query("ROLLBACK");
  transaction.release();
  assert.equal((await limiter.enforce("three", { user })).remaining, 1);
  await pool.end();
});

test("a slow database times out, and is left with no waiting backend or late charge", async (t) => {
  const errors: unknown[] = [];
  const strict = open(t, { schema: "spy", timeout: 300, onError: (error) => errors.push(error) });
  const lenient = open(t, { schema: "spy", timeout: 300, allowWhenUnavailable: true });
  await admin.query("SELECT pg_advisory_lock(1)");
  const [, allowed] = await Promise.all([
    assert.rejects(strict.consume("three", { user }), RateLimitUnavailable),
    lenient.consume("three", { user }),
  ]);
  assert.deepEqual([allowed.allowed, allowed.unavailable, errors.length], [true, true, 1]);
  await eventually(async () => (await one("TABLE spy.waiting")) === 0);
  await admin.query("SELECT pg_advisory_unlock(1)");
  assert.equal(await left("three"), 3);
  await eventually(async () => !(await lenient.consume("thousand", { user })).unavailable);
});

test("in a long stall, calls that keep timing out leave few backends waiting", async (t) => {
  const limiter = open(t, { schema: "spy", timeout: 100, allowWhenUnavailable: true });
  await admin.query("SELECT pg_advisory_lock(1)");
  for (let calls = 0; calls < 12; calls++) await limiter.consume("three", { user });
  const waiting = await one("TABLE spy.waiting");
  await admin.query("SELECT pg_advisory_unlock(1)");
  assert.ok(waiting <= 4, `${waiting} are waiting`);
});

test("a call that is late before it leaves is not charged", async () => {
  const limiter = new RateLimiter(url, { timeout: 300, onError: () => {} });
  const call = limiter.consume("three", { user });
  // The application holds up the event loop.
  Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 310);
  await assert.rejects(call, RateLimitUnavailable);
  await limiter.close();
  assert.equal(await left("three"), 3);
});

test("calls that fail at once leave the event loop its turns", async () => {
  const limiter = new RateLimiter(url, { allowWhenUnavailable: true, onError: () => {} });
  await limiter.close();
  await limiter.consume("three", { user });
  let hasTurned = false;
  setImmediate(() => (hasTurned = true));
  for (let calls = 0; calls < 3; calls++) await limiter.consume("three", { user });
  assert.ok(hasTurned);
});

test("closing lets a waiting call finish", async () => {
  const limiter = new RateLimiter(url, { timeout: 20_000, allowWhenUnavailable: true });
  const decision = limiter.consume("three", { user });
  await limiter.close();
  assert.equal((await decision).remaining, 2);
});
