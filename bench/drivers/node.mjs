// Usage: node.mjs LIMITER IN_FLIGHT KEYS POSTGRES_URL REDIS_URL
// Keeps so many calls in flight, in the turns of turns.py. A denial ends the program.

import { createInterface } from "node:readline";
import { Redis } from "ioredis";
import pg from "pg";
import { RateLimiter } from "pg-rate-limit";
import { RateLimiterPostgres, RateLimiterRedis } from "rate-limiter-flexible";

const name = process.argv[2];
const [inFlight, keys] = process.argv.slice(3, 5).map(Number);
const [postgresUrl, redisUrl] = process.argv.slice(5);
/** The same as the rule that loads.py defines. */
const WINDOW = { points: 1e9, duration: 300 };

/** rate-limiter-flexible leaves the headers to the application. */
function withHeaders(limiter) {
  return async (id) => {
    const { remainingPoints, msBeforeNext } = await limiter.consume(id);
    return {
      "X-RateLimit-Limit": String(WINDOW.points),
      "X-RateLimit-Remaining": String(remainingPoints),
      "X-RateLimit-Reset": String(Math.ceil((Date.now() + msBeforeNext) / 1000)),
    };
  };
}

/** Each gives a function from a key to the headers of the response. */
const limiters = {
  ours() {
    const limiter = new RateLimiter(postgresUrl, { timeout: 30_000 });
    return async (id) => (await limiter.enforce("bench", { id })).headers;
  },

  /** The statement that ours sends for a lone call, prepared, through node-postgres's own pool. */
  plain() {
    const pool = new pg.Pool({ connectionString: postgresUrl });
    const text = "SELECT rl_batch_text($1, true)";
    return async (id) => {
      const values = [JSON.stringify([{ rule_set: "bench", context: { id }, headers: true, book: false }])];
      const { rows } = await pool.query({ name: "plain", text, values, rowMode: "array" });
      const [decision] = JSON.parse(rows[0][0]);
      if (!decision.allowed) throw new Error(rows[0][0]);
      return decision.headers;
    };
  },

  redis() {
    const storeClient = new Redis(redisUrl, { enableAutoPipelining: inFlight > 1 });
    return withHeaders(new RateLimiterRedis({ storeClient, ...WINDOW }));
  },

  async postgres() {
    const storeClient = new pg.Pool({ connectionString: postgresUrl });
    const limiter = await new Promise((resolve, reject) => {
      const options = { storeClient, tableName: "limits", ...WINDOW };
      const made = new RateLimiterPostgres(options, (error) => (error ? reject(error) : resolve(made)));
    });
    // Our rule's counters are unlogged too.
    await storeClient.query("ALTER TABLE limits SET UNLOGGED");
    return withHeaders(limiter);
  },
};

const call = await limiters[name]();

for await (const seconds of createInterface({ input: process.stdin })) {
  const latencies = [];
  const start = performance.now();
  const end = start + 1000 * Number(seconds);
  const caller = async () => {
    for (let before = performance.now(); before < end; ) {
      await call(Math.floor(Math.random() * keys));
      const after = performance.now();
      latencies.push((after - before) / 1000);
      before = after;
    }
  };
  await Promise.all(Array.from({ length: inFlight }, caller));
  console.log((performance.now() - start) / 1000);
  console.log(latencies.join(" "));
}
