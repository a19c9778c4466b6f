/** The examples of docs/node.md work as they are printed. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { pipeline } from "node:stream/promises";
import { test } from "node:test";
import express, { type RequestHandler } from "express";
import fastify from "fastify";
import { Hono } from "hono";
import { STORES_SQL } from "pg-rate-limit";
import { refusalHandler } from "pg-rate-limit/express";
import postgres from "postgres";

import { HOST, serveFetch } from "./frameworks.js";
import { admin, clientOf, define, eventually, inTurn, one, open, url, user } from "./support.js";

const page = (name: string) => readFileSync(`${process.env.DOCS}/${name}`, "utf8");
const manual = page("node.md");
for (const [, sql] of manual.matchAll(/```sql\n(.*?)```/gs)) await admin.query(sql);
await admin.query(STORES_SQL);

/** A block of JavaScript after a heading. */
function example(heading: string, index = 0): string {
  return [...manual.slice(manual.indexOf(`# ${heading}\n`)).matchAll(/```js\n(.*?)```/gs)][index][1];
}

/** Runs code with these variables, and returns the value of `result` afterwards. */
function run(code: string, variables: object, result = "undefined") {
  const body = code
    .replace(/^import (\{.*\}) from (".*");/gm, "const $1 = await load($2);")
    .replace(/^export /gm, "");
  const scope = { ...variables, load: (name: string) => import(name) };
  return new Function(...Object.keys(scope), `return (async () => { ${body}\nreturn ${result}; })()`)(
    ...Object.values(scope),
  );
}

const remaining = async (response: Promise<Response>) =>
  (await response).headers.get("X-RateLimit-Remaining");
const post = (body: object = {}) => ({
  method: "POST",
  headers: { "content-type": "application/json" },
  body: JSON.stringify(body),
});

test.beforeEach(() => one("SELECT rl_clear('api')"));

test("Connecting", async () => {
  const limiter = await run(example("Connecting"), {}, "limiter");
  assert.equal((await limiter.peek("api", { ip: HOST })).remaining, 100);
  await limiter.close();
});

test("Express: enforce in an async handler gets the middleware's 429", async (t) => {
  const app = express();
  await run(example("Express"), { app, limiter: open(t) });
  const request = await clientOf(t, app.listen(0, HOST));
  assert.equal(await remaining(request("/health")), null);
  const [first, denied] = await inTurn(2, () => request("/export", post()));
  assert.deepEqual(
    [await first.text(), denied.status, denied.headers.get("Retry-After")],
    ["started", 429, "60"],
  );
  assert.deepEqual(await denied.json(), {
    message: "rate limit exceeded",
    failed_rule: "ip",
    retry_after: 60,
  });
});

test("Fastify, Hono and Next.js", async (t) => {
  const limiter = open(t);
  const [onFastify, onHono] = [fastify(), new Hono()];
  await run(example("Fastify"), { app: onFastify, limiter });
  await run(example("Hono"), { app: onHono, limiter });
  await onFastify.listen({ host: HOST, port: 0 });
  const servers = [
    onFastify.server,
    await serveFetch(onHono.fetch),
    await serveFetch(await run(example("Next.js"), { limiter }, "GET")),
  ];
  const seen = [];
  for (const server of servers)
    seen.push(await remaining((await clientOf(t, server))("/", { headers: { "x-forwarded-for": HOST } })));
  assert.deepEqual(seen, ["99", "98", "97"]);
});

test("Count only failures", async (t) => {
  const app = express().use(express.json());
  const logIn: RequestHandler = (_, response) => void response.sendStatus(401);
  await run(example("Count only failures"), { app, logIn, limiter: open(t) });
  const request = await clientOf(t, app.listen(0, HOST));
  const responses = await inTurn(4, () => request("/login", post({ email: user })));
  assert.deepEqual(
    responses.map(({ status }) => status),
    [401, 401, 401, 429],
  );
});

test("Reservations", async (t) => {
  await define("llm", { tokens: { algorithm: "quota", limit: 5000 } }, { key: "{account}" });
  await define("exports", { running: { algorithm: "concurrency", limit: 1 } }, { key: "{account}" });
  const limiter = open(t);
  const used = async (ruleSet: string) => (await limiter.usage(ruleSet, { account: user }))[0].used;

  const app = express().use((request, _, next) => (Object.assign(request, { account: user }), next()));
  const callModel = () => ({ chunks: ["a", "b"], usage: { total_tokens: 1000 } });
  await run(example("Reservations"), { app, limiter, callModel, pipeline });
  const request = await clientOf(t, app.use(refusalHandler).listen(0, HOST));
  assert.equal(await (await request("/chat", post())).text(), "ab");
  await eventually(async () => (await used("llm")) === 1000);
  await limiter.charge("llm", { account: user });
  assert.equal((await request("/chat", post())).status, 429);

  const slots: unknown[] = [];
  await run(example("Reservations", 1), {
    limiter,
    account: user,
    runExport: async () => slots.push(await used("exports")),
  });
  assert.deepEqual([...slots, await used("exports")], [1, 0]);
});

test("express-rate-limit", async (t) => {
  const app = express();
  await run(example("express-rate-limit"), { app, limiter: open(t) });
  assert.equal(await remaining((await clientOf(t, app.listen(0, HOST)))()), "99");
  assert.equal(await one("SELECT sum(used)::int FROM rate_limit.usage WHERE key LIKE 'express%'"), 1);
});

test("Better Auth", async (t) => {
  const settings = {
    baseURL: `http://${HOST}`,
    secret: user,
    emailAndPassword: { enabled: true },
    logger: { disabled: true },
  };
  const servers = await inTurn(2, async () => {
    const auth = await run(example("Better Auth"), { settings, limiter: open(t) }, "auth");
    return clientOf(t, await serveFetch(auth.handler));
  });
  const init = post({ email: "nobody", password: "wrong" });
  Object.assign(init.headers, { "x-forwarded-for": "192.0.2.1", origin: settings.baseURL });
  let turn = 0;
  const responses = await inTurn(4, () => servers[turn++ % 2]("/api/auth/sign-in/email", init));
  assert.deepEqual(
    responses.map(({ status }) => status),
    [400, 400, 400, 429],
  );
  assert.equal(responses[3].headers.get("X-Retry-After"), "10");
  assert.equal(await one("SELECT sum(used)::int FROM rate_limit.usage WHERE key LIKE 'better-auth%'"), 3);
});

test("Without a package, in clients.md", async (t) => {
  const sql = postgres(url, { prepare: false });
  t.after(() => sql.end());
  const calls = page("clients.md").split("// node-postgres\n")[1];
  const [viaPg, viaPostgres] = calls.replaceAll("api", "three").split("\n\n");
  const variables = { pool: admin, sql, context: { user }, cost: 0.1 };
  assert.equal(await run(viaPg, variables, "rows[0].decision.remaining"), 2.9);
  assert.equal(await run(viaPostgres, variables, "decision.remaining"), 2.8);
});
