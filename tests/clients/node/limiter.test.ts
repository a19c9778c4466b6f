/** The limiter on a database that has rules.sql. Each test has a user of its own. */

import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { readFile } from "node:fs/promises";
import net from "node:net";
import { after, beforeEach, test, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { type LimiterOptions, RateLimiter, RateLimitExceeded, RateLimitUnavailable } from "pg-rate-limit";
import postgres from "postgres";

const url = process.env.DATABASE_URL!;
const admin = new pg.Client(process.env.DIRECT_URL);
await admin.connect();
after(() => admin.end());

let user: string;
beforeEach(async () => {
  user = randomUUID();
  await admin.query("TRUNCATE spy.batches");
});

function open(t: TestContext, options: LimiterOptions = {}, connection: string | pg.Pool = url) {
  const limiter = new RateLimiter(connection, { timeout: 20_000, onError: () => {}, ...options });
  t.after(() => limiter.close());
  return limiter;
}

async function one(text: string, ...values: unknown[]) {
  return (await admin.query({ text, values, rowMode: "array" })).rows[0][0];
}

const left = (ruleSet: string) => one("SELECT rl_peek($1, $2) -> 'remaining'", ruleSet, { user });
const batches = () => one("SELECT coalesce(json_agg(size ORDER BY id), '[]') FROM spy.batches");

async function eventually(holds: () => Promise<boolean>) {
  while (!(await holds())) await sleep(20);
}

test("takes floats, UUIDs, bigints and nested objects as they are", async (t) => {
  const limiter = open(t, { brief: false });
  const float = await limiter.consume("three", { user }, { cost: 0.1 });
  assert.deepEqual([float.remaining, float.rules?.[0].key], [2.9, user]);
  const nested = await limiter.consume("priced", { user: { id: 2n ** 63n }, price: 1n, at: new Date() });
  assert.deepEqual([nested.remaining, nested.rules?.[0].key], [1, "9223372036854775808"]);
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
  await assert.rejects(open(t, { schema: "nope" }).consume("three"), { code: "3F000" });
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

test("a reservation is settled, cancelled by an exception, or left at its estimate", async (t) => {
  const limiter = open(t);
  const reserve = <T>(work: Parameters<typeof limiter.reserve<T>>[3], cost = 100) =>
    limiter.reserve("thousand", { user }, { cost }, work);
  const failure = new Error("the work failed");

  const settled = await reserve(async (reservation) => {
    assert.equal(await left("thousand"), 900);
    return reservation.settle({ cost: 10.5 });
  });
  assert.deepEqual([settled?.status, await left("thousand")], ["settled", 989.5]);

  await assert.rejects(reserve(() => Promise.reject(failure)), failure);
  assert.equal(await left("thousand"), 989.5);

  assert.deepEqual([await reserve(() => "done"), await left("thousand")], ["done", 889.5]);

  await assert.rejects(reserve((reservation) => reservation.settle({ cost: -1 })), { code: "22023" });
  assert.equal(await left("thousand"), 789.5);

  await assert.rejects(reserve(() => assert.fail("ran"), 800), RateLimitExceeded);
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

test("a server that never answers times out", async (t) => {
  const silent = net.createServer((socket) => socket.resume()).listen(0, "127.0.0.1");
  await once(silent, "listening");
  t.after(() => void silent.close());
  const address = `postgresql://postgres@127.0.0.1:${(silent.address() as net.AddressInfo).port}`;
  const strict = open(t, { timeout: 50 }, address);
  await assert.rejects(strict.consume("three"), RateLimitUnavailable);
  await assert.rejects(strict.reserve("three", {}, {}, () => assert.fail("ran")), RateLimitUnavailable);
  const lenient = open(t, { timeout: 50, allowWhenUnavailable: true }, address);
  assert.equal(await lenient.reserve("three", {}, {}, ({ decision }) => decision.unavailable), true);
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

test("the manual's plain calls", async (t) => {
  const manual = await readFile(process.env.MANUAL!, "utf8");
  const sql = postgres(url, { prepare: false });
  t.after(() => sql.end());
  const run = (driver: string, result: string) => {
    const line = new RegExp(`^// ${driver}.*\\n(.*)`, "m").exec(manual)![1]!.replace("api", "three");
    const body = `return (async () => { ${line} return ${result}; })()`;
    return new Function("pool", "sql", "context", "cost", body)(admin, sql, { user }, 0.1);
  };
  assert.equal(await run("node-postgres", "rows[0].decision.remaining"), 2.9);
  assert.equal(await run("postgres.js", "decision.remaining"), 2.8);
});
