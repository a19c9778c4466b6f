/** Every framework's middleware does the same, in a real application over HTTP. */

import assert from "node:assert/strict";
import { describe, test, type TestContext } from "node:test";
import type { RateLimiter, RequestContext, Reservation } from "pg-rate-limit";

import { type App, frameworks } from "./frameworks.js";
import { clientOf, define, eventually, grantee, inTurn, latch, left, open, user } from "./support.js";

const window = (limit: number) => ({ algorithm: "fixed_window", limit, window: 60 });
await define("two", { two: window(2) });
await define("hundred", { hundred: window(100) });
await define("logins", { logins: window(3) }, { counts: "attempts" });
await define("tokens", { tokens: { algorithm: "quota", limit: 5000 } });
const plainRole = await grantee("logins");
/** Nothing listens there. */
const DOWN = "postgresql://postgres@%2Fnonexistent/postgres";

type Chunks = AsyncIterable<string>;

const ok = { handle: () => ({ body: "ok" }) };
const statuses = (responses: Response[]) => responses.map((response) => response.status);
const headers = (response: Response, ...names: string[]) => names.map((name) => response.headers.get(name));

for (const [framework, serve] of Object.entries(frameworks)) {
  const start = async (t: TestContext, app: App, limiter = open(t)) => {
    // Hono logs what a handler throws.
    t.mock.method(console, "error", () => {});
    return clientOf(t, await serve(limiter, app));
  };

  describe(framework, () => {
    test("adds the headers, leaves the decision on the request, and answers a denial", async (t) => {
      const routes: App["routes"] = {
        "/": { handle: ({ decision }) => ({ body: `${decision?.remaining} left` }) },
      };
      const get = await start(t, { limit: { ruleSet: "two" }, routes });
      const [first, second, denied] = await inTurn(3, get);
      assert.deepEqual([await first.text(), await second.text()], ["1 left", "0 left"]);
      assert.deepEqual(headers(first, "RateLimit", "X-RateLimit-Remaining", "Retry-After"), [
        '"two";r=1;t=60',
        "1",
        null,
      ]);
      assert.deepEqual(
        [denied.status, ...headers(denied, "Retry-After", "RateLimit-Policy")],
        [429, "60", '"two";q=2;w=60'],
      );
      assert.deepEqual(await denied.json(), {
        message: "rate limit exceeded",
        failed_rule: "two",
        retry_after: 60,
      });
    });

    test("a wrong call is a 500, and an outage a 503 unless it is allowed", async (t) => {
      const app = { limit: { ruleSet: "two" }, routes: { "/": ok } };
      const wrong = await start(
        t,
        { ...app, limit: { ruleSet: "nope" } },
        open(t, { allowWhenUnavailable: true }),
      );
      assert.equal((await wrong()).status, 500);
      const down = await (await start(t, app, open(t, {}, DOWN)))();
      assert.deepEqual([down.status, await down.json()], [503, { message: "rate limiter unavailable" }]);
      const lenient = open(t, { allowWhenUnavailable: true }, DOWN);
      const counting = {
        ...app,
        routes: { "/": { ...ok, limit: { ruleSet: "two", countIf: () => false } } },
      };
      assert.equal((await (await start(t, counting, lenient))()).status, 200);
    });

    test("skips, and lets the application answer a denial", async (t) => {
      const limit: App["limit"] = {
        ruleSet: "once",
        skip: (path) => path === "/health",
        onDenied: (decision) => ({ wait: decision.retry_after }),
      };
      const get = await start(t, { limit, routes: { "/": ok, "/health": ok } });
      const [health, first, denied, later] = [
        await get("/health"),
        await get(),
        await get(),
        await get("/health"),
      ];
      assert.deepEqual(statuses([health, first, denied, later]), [200, 200, 429, 200]);
      assert.deepEqual([await denied.json(), ...headers(denied, "Retry-After")], [{ wait: 60 }, "60"]);
      assert.deepEqual(headers(later, "RateLimit"), [null]);
    });

    test("the default context is the address, the method and one spelling of the path", async (t) => {
      const seen: RequestContext[] = [];
      const context = (defaults: RequestContext) => (seen.push(defaults), { user });
      const get = await start(t, { limit: { ruleSet: "hundred", context }, routes: { "/login": ok } });
      const init = { method: "DELETE", headers: { "x-forwarded-for": "192.0.2.1, 192.0.2.2" } };
      const ip = framework === "fetch" ? "192.0.2.2" : "127.0.0.1";
      for (const path of ["/login?next=/", "/%6Cogin", "/login/", "/LOGIN"]) {
        const { status } = await get(path, init);
        if (status !== 404) assert.deepEqual(seen.at(-1), { ip, method: "DELETE", path: "/login" }, path);
      }
      assert.ok(seen.length > 0);
    });

    test("two limits are both listed, and X-RateLimit-* are of the one with less remaining", async (t) => {
      const routes = { "/": { ...ok, limit: { ruleSet: "hundred" } } };
      const responses = await inTurn(3, await start(t, { limit: { ruleSet: "two" }, routes }));
      assert.deepEqual(statuses(responses), [200, 200, 429]);
      assert.deepEqual(
        responses.map((it) => headers(it, "RateLimit", "X-RateLimit-Limit", "X-RateLimit-Remaining")),
        [
          ['"two";r=1;t=60, "hundred";r=99;t=60', "2", "1"],
          ['"two";r=0;t=60, "hundred";r=98;t=60', "2", "0"],
          ['"two";r=0;t=60', "2", "0"],
        ],
      );
    });

    test("a route's tighter limit takes over the headers, even one that it lacks", async (t) => {
      const routes = { "/": { ...ok, limit: { ruleSet: "three", cost: 2 } } };
      const [first, denied] = await inTurn(2, await start(t, { limit: { ruleSet: "hundred" }, routes }));
      const expected = ['"hundred";q=100;w=60, "three";q=3', "3", null];
      assert.deepEqual(statuses([first, denied]), [200, 429]);
      for (const response of [first, denied]) {
        assert.deepEqual(
          headers(response, "RateLimit-Policy", "X-RateLimit-Limit", "X-RateLimit-Reset"),
          expected,
        );
      }
    });

    test("a denial in a handler gets the middleware's answer", async (t) => {
      const limiter = open(t);
      const handle = async () => (await limiter.enforce("once", { user }), { body: "ok" });
      const get = await start(t, { limit: { ruleSet: "hundred" }, routes: { "/": { handle } } }, limiter);
      const [, denied] = await inTurn(2, get);
      assert.deepEqual(await denied.json(), {
        message: "rate limit exceeded",
        failed_rule: "once",
        retry_after: 60,
      });
      assert.deepEqual(
        [denied.status, ...headers(denied, "Retry-After", "RateLimit")],
        [429, "60", '"hundred";r=98;t=60, "once";r=0;t=60'],
      );
    });

    test("with countIf, twelve wrong passwords at once get three guesses, and right ones cost nothing", async (t) => {
      let guesses = 0;
      const checked = latch();
      const handle: App["routes"][string]["handle"] = async ({ password }) => {
        if (password === "right") return { body: "welcome" };
        guesses += 1;
        await checked.opened;
        return { status: 401, body: "wrong" };
      };
      const limit: App["limit"] = { ruleSet: "logins", countIf: (status) => status >= 400 };
      const get = await start(t, { routes: { "/": { limit, handle } } }, open(t, {}, plainRole.url));
      for (let logins = 0; logins < 5; logins++) {
        assert.equal((await get("/", { headers: { "x-password": "right" } })).status, 200);
        await eventually(async () => (await left("logins")) === 3);
      }

      let answered = 0;
      const attempts = Array.from({ length: 12 }, () => get().finally(() => (answered += 1)));
      await eventually(() => answered + guesses === 12);
      checked.open();
      assert.deepEqual(statuses(await Promise.all(attempts)).sort(), [
        ...Array(3).fill(401),
        ...Array(9).fill(429),
      ]);
      assert.deepEqual([guesses, (await get()).status], [3, 429]);
    });

    test("with countIf, a request counts if its client leaves or countIf throws", async (t) => {
      const [arrived, gone] = [latch(), latch()];
      const errors: unknown[] = [];
      const slow = async () => (arrived.open(), await gone.opened, { status: 401, body: "wrong" });
      const routes = {
        "/slow": { handle: slow, limit: { ruleSet: "logins", countIf: (status: number) => status >= 400 } },
        "/broken": { ...ok, limit: { ruleSet: "logins", countIf: () => assert.fail("broken") } },
      };
      const limiter = open(t, { onError: (error) => errors.push(error) });
      const reserve = t.mock.method(limiter, "reserve");
      const get = await start(t, { routes }, limiter);
      const leaving = new AbortController();
      const request = get("/slow", { signal: leaving.signal });
      await arrived.opened;
      leaving.abort();
      await assert.rejects(request);
      assert.equal((await get("/broken")).status, 200);
      gone.open();
      await eventually(() => errors.length === 1);
      for (const { result } of reserve.mock.calls) {
        const reservation = (await result) as Reservation;
        await eventually(async () => !(await reservation.extend()));
      }
      assert.equal(await left("logins"), 1);
    });

    /** Ten chunks, of which the last waits to be let go. Then it settles. */
    function stream(
      t: TestContext,
      reserve: (limiter: RateLimiter, chunks: (it: Reservation) => Chunks) => Promise<Chunks>,
    ) {
      const [limiter, last] = [open(t), latch()];
      async function* chunks(reservation: Reservation) {
        for (let sent = 0; sent < 9; sent++) yield "x";
        await last.opened;
        yield "x";
        await reservation.settle({ cost: 1000 });
      }
      const routes = { "/": { handle: async () => ({ body: await reserve(limiter, chunks) }) } };
      return { started: start(t, { limit: { ruleSet: "hundred" }, routes }, limiter), last };
    }

    test("a stream that is returned from a block settles when it ends", async (t) => {
      const { started, last } = stream(t, (limiter, chunks) =>
        limiter.reserve("tokens", { user }, { cost: 4000 }, chunks),
      );
      const response = await (await started)();
      assert.equal(await left("tokens"), 1000);
      last.open();
      assert.deepEqual([await response.text(), await left("tokens")], ["x".repeat(10), 4000]);
    });

    test("without a block, a denial is a 429 before the stream starts", async (t) => {
      const { started, last } = stream(t, async (limiter, chunks) =>
        chunks(await limiter.reserve("tokens", { user }, { cost: 4000 })),
      );
      const [streaming, denied] = await inTurn(2, await started);
      assert.deepEqual([denied.status, (await denied.json()).failed_rule], [429, "tokens"]);
      last.open();
      assert.deepEqual([await streaming.text(), await left("tokens")], ["x".repeat(10), 4000]);
    });

    test("a login inside a block, whose check throws, is limited", async (t) => {
      const limiter = open(t);
      const handle = () => limiter.reserve("logins", { user }, {}, () => assert.fail("wrong password"));
      const get = await start(t, { limit: { ruleSet: "hundred" }, routes: { "/": { handle } } }, limiter);
      assert.deepEqual(statuses(await inTurn(4, get)), [500, 500, 500, 429]);
    });
  });
}
