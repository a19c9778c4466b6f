/** What the network and poolers do to the limiter's connections, as an application's clients see it. */

import assert from "node:assert/strict";
import { test, type TestContext } from "node:test";
import { type LimiterOptions, RateLimitUnavailable } from "pg-rate-limit";

import { frameworks } from "./frameworks.js";
import { Relay } from "./relay.js";
import { clientOf, directUrl, inTurn, left, open, user } from "./support.js";

async function start(t: TestContext, url: string, options: LimiterOptions = {}) {
  const limiter = open(t, options, url);
  const app = { limit: { ruleSet: "thousand" }, routes: { "/": { handle: () => ({ body: "ok" }) } } };
  const get = await clientOf(t, await frameworks.express(limiter, app));
  return { limiter, status: async () => (await get()).status };
}

const withHosts = (...hosts: string[]) => directUrl.replace(new URL(directUrl).host, hosts.join());

test("with a silent server, only the call times out", async (t) => {
  const relay = await Relay.start(t, directUrl);
  relay.mode = "silent";
  const { limiter, status } = await start(t, relay.url, { timeout: 50 });
  assert.equal(await status(), 503);
  await assert.rejects(
    limiter.reserve("three", {}, {}, () => assert.fail("ran")),
    RateLimitUnavailable,
  );

  const lenient = open(t, { timeout: 50, allowWhenUnavailable: true }, relay.url);
  assert.equal(await lenient.reserve("three", {}, {}, ({ decision }) => decision.unavailable), true);
  assert.equal((await lenient.peek("three")).unavailable, true);
  await assert.rejects(lenient.charge("three"), RateLimitUnavailable);
});

test("a pooler's FATAL XX000 is an outage", async (t) => {
  const relay = await Relay.start(t, directUrl);
  // No connection is idle for long enough to be pinged.
  t.mock.method(performance, "now", () => 0);
  for (const allowWhenUnavailable of [false, true]) {
    const errors: unknown[] = [];
    const { status } = await start(t, relay.url, {
      allowWhenUnavailable,
      onError: (error) => errors.push(error),
    });
    assert.equal(await status(), 200);
    relay.dropConnections("fatal");
    assert.deepEqual(await inTurn(2, status), [allowWhenUnavailable ? 200 : 503, 200]);
    assert.equal((errors[0] as { cause: { code: string } }).cause.code, "XX000");
  }
});

test("the second host is reached if the first is silent, and is then kept", async (t) => {
  const [first, second] = [await Relay.start(t, directUrl), await Relay.start(t, directUrl)];
  first.mode = "silent";
  const { status } = await start(t, withHosts(first.host, second.host), { timeout: 3000 });
  assert.deepEqual([await inTurn(3, status), first.accepted], [[200, 200, 200], 1]);

  [first.mode, second.mode] = ["relaying", "refusing"];
  second.dropConnections("reset");
  await status();
  assert.deepEqual([await status(), first.accepted], [200, 2]);
});

for (const answer of ["nothing", "reset"] as const) {
  test(`a call succeeds, once, on idle connections that a NAT has dropped and answers with ${answer}`, async (t) => {
    const relay = await Relay.start(t, directUrl);
    const { limiter, status } = await start(t, relay.url, { timeout: 3000 });
    await Promise.all(Array.from({ length: 4 }, () => limiter.peek("thousand", { user })));
    assert.equal(relay.accepted, 4);
    relay.dropConnections(answer);
    const now = performance.now.bind(performance);
    t.mock.method(performance, "now", () => now() + 5000);
    assert.deepEqual([await status(), await left("thousand")], [200, 999]);
  });
}
