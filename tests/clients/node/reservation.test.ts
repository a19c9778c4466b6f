/** Reservations, outside any framework. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { RateLimitExceeded, type Reservation } from "pg-rate-limit";

import { Relay } from "./relay.js";
import { define, left, one, open, realClockUrl, user } from "./support.js";

const slot = { algorithm: "concurrency", limit: 1 };
await define("job", { slot });
const rules = [
  { name: "slot", key: "{user}", cost: 1, policy: slot },
  { name: "tokens", key: "{user}", policy: { algorithm: "quota", limit: 1000 } },
];
await one("SELECT rl_define('both', $1)", JSON.stringify(rules));

const used = () => one("SELECT json_object_agg(rule, used) FROM rl_usage('both', $1)", { user });
const failure = new Error("the work failed");
const TOO_LATE = { name: "RateLimitError", code: "55000" };

test("only settling or cancelling lowers the estimate, and every end of a block frees its slots", async (t) => {
  const limiter = open(t);
  const reserve = (work: (reservation: Reservation) => unknown, cost = 100) =>
    limiter.reserve("both", { user }, { cost }, work);

  await reserve(async ({ settle }) => {
    assert.deepEqual(await used(), { slot: 1, tokens: 100 });
    assert.equal((await settle({ cost: 10.5 }))?.status, "settled");
  });
  assert.deepEqual(await used(), { slot: 0, tokens: 10.5 });

  await assert.rejects(
    reserve(() => Promise.reject(failure)),
    failure,
  );
  assert.deepEqual(await used(), { slot: 0, tokens: 110.5 });

  assert.deepEqual([await reserve(() => "done"), await used()], ["done", { slot: 0, tokens: 210.5 }]);

  await assert.rejects(
    reserve(({ settle }) => settle({ cost: -1 })),
    { code: "22023" },
  );
  assert.deepEqual(await used(), { slot: 0, tokens: 310.5 });

  await reserve(({ cancel }) => cancel());
  await reserve(({ settle }) => void settle({ cost: 1 }));
  assert.deepEqual(await used(), { slot: 0, tokens: 311.5 });

  await assert.rejects(
    reserve(() => assert.fail("ran"), 800),
    RateLimitExceeded,
  );
});

test("a late settlement corrects the amount or throws", async (t) => {
  const limiter = open(t);
  const outlived = await limiter.reserve("thousand", { user }, { cost: 400 }, (reservation) => reservation);
  await outlived.settle({ cost: 100 });
  assert.equal((await outlived.settle({ cost: 100 }))?.status, "repeat");
  await assert.rejects(outlived.settle({ cost: 50 }), TOO_LATE);
  assert.equal(await left("thousand"), 900);

  const freed = await limiter.reserve("both", { user }, { cost: 400 }, (reservation) => reservation);
  await assert.rejects(freed.settle({ cost: 100 }), { ...TOO_LATE, message: /its block has ended/ });
});

test("an expired reservation says so, and its overrun is still charged", async (t) => {
  const limiter = open(t, {}, realClockUrl);
  const reservation = await limiter.reserve("thousand", { user }, { cost: 100, ttl: "1 hour" });
  assert.deepEqual([await reservation.extend("1 ms"), reservation.signal.aborted], [true, false]);
  await sleep(5);
  assert.deepEqual([await reservation.extend(), reservation.signal.aborted], [false, true]);
  await assert.rejects(reservation.settle({ cost: 300 }), { ...TOO_LATE, message: /expired/ });
  assert.equal((await limiter.peek("thousand", { user })).remaining, 700);
});

test("a job that outlasts its ttl keeps its slot", async (t) => {
  const limiter = open(t, {}, realClockUrl);
  await limiter.reserve("job", { user }, { ttl: "2 s" }, async ({ signal }) => {
    await sleep(2500);
    await assert.rejects(limiter.reserve("job", { user }), RateLimitExceeded);
    assert.equal(signal.aborted, false);
  });
  assert.equal((await limiter.reserve("job", { user })).decision.allowed, true);
});

test("a job learns that it has lost its slot, also if the database is out of reach", async (t) => {
  const relay = await Relay.start(t, realClockUrl);
  const limiter = open(t, { allowWhenUnavailable: true }, relay.url);
  const lost = (signal: AbortSignal) => signal.aborted || once(signal, "abort");
  await limiter.reserve("job", { user }, { ttl: "200 ms" }, async ({ signal }) => {
    // The job holds up the event loop, and so its own renewals.
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 250);
    await lost(signal);
    assert.equal(signal.reason.code, "55000");
  });
  await limiter.reserve("job", { user }, { ttl: "200 ms" }, async ({ signal }) => {
    relay.mode = "refusing";
    relay.dropConnections("reset");
    await lost(signal);
  });
});

test("with an id, reserving again charges nothing", async (t) => {
  const limiter = open(t);
  for (let tries = 0; tries < 2; tries++) await limiter.reserve("thousand", { user }, { cost: 100, id: "a" });
  assert.equal(await left("thousand"), 900);
});
