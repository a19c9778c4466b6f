/** NestJS's global guard and filter, beside handlers that are not HTTP routes. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { test, type TestContext } from "node:test";
import { ApolloDriver } from "@nestjs/apollo";
import { Module } from "@nestjs/common";
import { APP_GUARD, NestFactory } from "@nestjs/core";
import { GraphQLModule, Query, Resolver } from "@nestjs/graphql";
import { WsAdapter } from "@nestjs/platform-ws";
import { SubscribeMessage, WebSocketGateway } from "@nestjs/websockets";
import { RateLimiter } from "pg-rate-limit";
import { RateLimit, RateLimitFilter, RateLimitGuard } from "pg-rate-limit/nestjs";
import WebSocket from "ws";

import { HOST } from "./frameworks.js";
import { clientOf, inTurn, left, open, user } from "./support.js";

async function start(t: TestContext) {
  const limiter = open(t);
  const context = (request: { headers: Record<string, string> }) => ({ user: request.headers["x-user"] });

  @Resolver()
  class Fields {
    @Query("plain")
    plain() {
      return "ok";
    }

    @Query("decorated")
    @RateLimit({ ruleSet: "once", context })
    decorated() {
      return "ok";
    }

    @Query("enforcing")
    async enforcing() {
      await limiter.enforce("once", { user }, { cost: 2 });
    }
  }

  @WebSocketGateway()
  class Gateway {
    @SubscribeMessage("ping")
    ping() {
      return "pong";
    }
  }

  const typeDefs = "type Query { plain: String, decorated: String, enforcing: String }";
  const guard = { provide: APP_GUARD, useValue: new RateLimitGuard(limiter, { ruleSet: "three", context }) };
  @Module({
    imports: [GraphQLModule.forRoot({ driver: ApolloDriver, typeDefs })],
    providers: [Fields, Gateway, guard, { provide: RateLimiter, useValue: limiter }],
  })
  class Root {}

  const app = await NestFactory.create(Root, { logger: false, abortOnError: false });
  app.useGlobalFilters(new RateLimitFilter()).useWebSocketAdapter(new WsAdapter(app));
  const request = await clientOf(t, await app.listen(0, HOST));
  const query = async (query: string) => {
    const init = {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ query }),
    };
    const { data, errors = [] } = await (await request("/graphql", init)).json();
    return [data, ...errors.map(({ message }: Error) => message)];
  };
  return { query, port: request.port };
}

test("the guard counts a GraphQL request once", async (t) => {
  const { query } = await start(t);
  const [answered, exceeded] = [[{ a: "ok", b: "ok" }], "rate limit exceeded"];
  const expected = [answered, answered, answered, [{ a: null, b: null }, exceeded, exceeded]];
  assert.deepEqual(await inTurn(4, () => query("{ a: plain, b: plain }")), expected);
});

test("the decorator counts each call of a resolver, and the filter reports a resolver's own denial", async (t) => {
  const { query } = await start(t);
  assert.deepEqual(await query("{ a: decorated, b: decorated }"), [
    { a: "ok", b: null },
    "rate limit exceeded",
  ]);
  assert.deepEqual(await query("{ plain, enforcing }"), [
    { plain: "ok", enforcing: null },
    "rate limit exceeded",
  ]);
});

test("the guard passes over a gateway", async (t) => {
  const socket = new WebSocket(`ws://${HOST}:${(await start(t)).port}`);
  await once(socket, "open");
  socket.send(JSON.stringify({ event: "ping" }));
  const [answer] = await once(socket, "message");
  socket.terminate();
  assert.deepEqual([JSON.parse(String(answer)), await left("three")], ["pong", 3]);
});
