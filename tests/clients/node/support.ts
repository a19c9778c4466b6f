/** What the test files share. They run on a database that has rules.sql, whose clock stands still. */

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import type { Server } from "node:http";
import type { AddressInfo } from "node:net";
import { after, beforeEach, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import pg from "pg";
import { type LimiterOptions, RateLimiter } from "pg-rate-limit";

/** It may be that of a pooler. */
export const url = process.env.DATABASE_URL!;
export const directUrl = process.env.DIRECT_URL!;
export const realClockUrl = `${directUrl}?options=${encodeURIComponent("-c rate_limit.now=")}`;

export const admin = new pg.Client(directUrl);
await admin.connect();
after(() => admin.end());

/** Each test has one of its own. */
export let user: string;
beforeEach(() => void (user = randomUUID()));

export function open(t: TestContext, options: LimiterOptions = {}, connection: string | pg.Pool = url) {
  const limiter = new RateLimiter(connection, { timeout: 20_000, onError: () => {}, ...options });
  t.after(() => limiter.close());
  return limiter;
}

export async function one(text: string, ...values: unknown[]) {
  return (await admin.query({ text, values, rowMode: "array" })).rows[0][0];
}

/** A rule set with a rule for each policy, under its name, and keyed by the user. */
export async function define(ruleSet: string, policies: Record<string, object>, fields: object = {}) {
  const rules = Object.entries(policies).map(([name, policy]) => ({
    name,
    key: "{user}",
    policy,
    ...fields,
  }));
  await one("SELECT rl_define($1, $2)", ruleSet, JSON.stringify(rules));
}

/** The URL of a new role that has only a plain grant on these rule sets. */
export async function grantee(...ruleSets: string[]) {
  const role = `role_${randomUUID().slice(0, 8)}`;
  await admin.query(`CREATE ROLE ${role} LOGIN`);
  for (const ruleSet of ruleSets) await one("SELECT rl_grant($1, $2)", ruleSet, role);
  return { role, url: directUrl.replace("postgres@", `${role}@`) };
}

export const left = (ruleSet: string) => one("SELECT rl_peek($1, $2, 0) -> 'remaining'", ruleSet, { user });

export async function eventually(holds: () => unknown) {
  const deadline = performance.now() + 30_000;
  while (!(await holds())) {
    if (performance.now() > deadline) throw new Error(`never true: ${holds}`);
    await sleep(10);
  }
}

export interface Client {
  (path?: string, init?: RequestInit & { headers?: Record<string, string> }): Promise<Response>;
  readonly port: number;
}

/** Makes requests as the test's user, to a server that is closed when the test ends. */
export async function clientOf(t: TestContext, server: Server): Promise<Client> {
  if (!server.listening) await once(server, "listening");
  t.after(() => server.close().closeAllConnections());
  const { port } = server.address() as AddressInfo;
  const request = (path = "/", init: Parameters<Client>[1] = {}) =>
    fetch(`http://127.0.0.1:${port}${path}`, { ...init, headers: { "x-user": user, ...init.headers } });
  return Object.assign(request, { port });
}

export async function inTurn<T>(times: number, action: () => Promise<T>): Promise<T[]> {
  const results = [];
  while (results.length < times) results.push(await action());
  return results;
}

export function latch() {
  let open!: () => void;
  return { opened: new Promise<void>((resolve) => (open = resolve)), open };
}
