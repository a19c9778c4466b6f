/** What is particular to one framework. */

import assert from "node:assert/strict";
import { once } from "node:events";
import net from "node:net";
import { pipeline } from "node:stream/promises";
import { test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";
import express from "express";
import fastify from "fastify";
import { Hono } from "hono";
import type { RequestContext } from "pg-rate-limit";
import * as forExpress from "pg-rate-limit/express";
import * as forFastify from "pg-rate-limit/fastify";
import * as forFetch from "pg-rate-limit/fetch";
import * as forHono from "pg-rate-limit/hono";

import { HOST, serveFetch } from "./frameworks.js";
import { clientOf, define, eventually, inTurn, latch, left, open, user } from "./support.js";

const context = () => ({ user });

test("a wrong option is an error when the middleware is made", (t) => {
  const limiter = open(t);
  for (const { rateLimit } of [forExpress, forFastify, forHono, forFetch]) {
    const make = (limit: object) => () => Reflect.apply(rateLimit, undefined, [limiter, limit]);
    assert.throws(make({ ruleSet: "api", max: 5 }), /unknown option "max" \(known: ruleSet, context/);
    assert.throws(make({}), /"ruleSet" must be/);
    assert.throws(make({ ruleSet: "api", skip: ["/health"] }), /"skip" must be a function/);
  }
});

test("a client that leaves after 9 of 10 chunks pays the estimate", async (t) => {
  await define("tokens", { tokens: { algorithm: "quota", limit: 5000 } });
  const [limiter, ended] = [open(t), latch()];
  const app = express().get("/", (_, response) => {
    async function* chunks() {
      yield "x".repeat(9);
      await once(response, "close");
      yield "x";
    }
    const streaming = limiter.reserve("tokens", { user }, { cost: 4000 }, async ({ settle }) => {
      await pipeline(chunks, response);
      await settle({ cost: 1000 });
    });
    streaming.catch(ended.open);
  });
  const reader = (await (await clientOf(t, app.listen(0, HOST)))()).body!.getReader();
  await reader.read();
  await reader.cancel();
  await ended.opened;
  assert.equal(await left("tokens"), 1000);
});

test("Express: the path is the whole one in a router, and a function that throws nothing admits nobody", async (t) => {
  const paths: string[] = [];
  const failing = (_: unknown, { path }: RequestContext) => (paths.push(path), Promise.reject());
  const router = express.Router().use(forExpress.rateLimit(open(t), { ruleSet: "three", context: failing }));
  const get = await clientOf(t, express().set("env", "test").use("/v1", router).listen(0, HOST));
  const responses = [await get("/V1//a%00"), await get("/v1/%zz")];
  assert.deepEqual(
    [responses.map(({ status }) => status), paths],
    [
      [500, 500],
      ["/v1/a\ufffd", "/v1/%zz"],
    ],
  );
});

test("Fastify: a denied client that closes its socket during an async onSend hook runs no handler", async (t) => {
  const limiter = open(t);
  await limiter.enforce("once", { user });
  let [handled, sending, sent] = [0, 0, 0];
  const app = fastify();
  app.addHook("onRequest", forFastify.rateLimit(limiter, { ruleSet: "once", context }));
  app.addHook("onSend", async (_, reply) => {
    sending += 1;
    await once(reply.raw, "close");
    await nextTurn();
    sent += 1;
  });
  app.get("/", async () => (handled += 1));
  await app.listen({ host: HOST, port: 0 });
  const socket = net.connect((await clientOf(t, app.server)).port, HOST);
  socket.write("GET / HTTP/1.1\r\nHost: test\r\n\r\n");
  await eventually(() => sending > 0);
  socket.destroy();
  await eventually(() => sent > 0);
  assert.deepEqual([handled, sending], [0, 1]);
});

test("Fastify: the path is in lower case only if routing ignores case", async (t) => {
  const paths: string[] = [];
  const limit = {
    ruleSet: "three",
    context: (_: unknown, { path }: RequestContext) => (paths.push(path), { user }),
  };
  for (const caseSensitive of [true, false]) {
    await fastify({ caseSensitive })
      .addHook("onRequest", forFastify.rateLimit(open(t), limit))
      .inject("/Login");
  }
  assert.deepEqual(paths, ["/Login", "/login"]);
});

test("Hono and fetch: a response with immutable headers gets the limit's, and keeps its own", async (t) => {
  const [limiter, limit] = [open(t), { ruleSet: "three", context }];
  const redirect = () => Response.redirect("http://127.0.0.1/elsewhere", 302);
  const hono = new Hono().use(forHono.rateLimit(limiter, limit)).get("/", redirect);
  const seen = [];
  for (const handler of [hono.fetch, forFetch.rateLimit(limiter, limit, redirect)]) {
    const { status, headers } = await (
      await clientOf(t, await serveFetch(handler))
    )("/", { redirect: "manual" });
    seen.push([status, headers.get("Location"), headers.get("X-RateLimit-Remaining")]);
  }
  assert.deepEqual(seen, [
    [302, "http://127.0.0.1/elsewhere", "2"],
    [302, "http://127.0.0.1/elsewhere", "1"],
  ]);
});

test("fetch: the handler gets its other arguments, and one shared response gathers no headers", async (t) => {
  const shared = new Response(null, { status: 204 });
  const handler = (_: Request, { id }: { id: number }) => (assert.equal(id, 7), shared);
  const limited = forFetch.rateLimit(open(t), { ruleSet: "three", context }, handler);
  const responses = await inTurn(2, () => limited(new Request("http://127.0.0.1/"), { id: 7 }));
  assert.deepEqual(
    responses.map(({ headers }) => headers.get("RateLimit")),
    ['"three";r=2', '"three";r=1'],
  );
});
