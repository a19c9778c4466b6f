// Usage: node.js (ours | redis) URL IN_FLIGHT SECONDS KEYS LIMIT WINDOW
// Keeps so many calls in flight, and prints what it measured as JSON.

const [kind, url, ...numbers] = process.argv.slice(2);
const [inFlight, seconds, keys, limit, window] = numbers.map(Number);
const WARM_UP_SECONDS = 1;

/** Each gives a function that says whether a key's call is allowed. */
const limiters = {
  async ours() {
    const { RateLimiter } = await import("pg-rate-limit");
    const limiter = new RateLimiter(url, { timeout: 30_000 });
    return async (id) => (await limiter.consume("bench", { id })).allowed;
  },

  async redis() {
    const { Redis } = await import("ioredis");
    const { RateLimiterRedis } = await import("rate-limiter-flexible");
    const limiter = new RateLimiterRedis({ storeClient: new Redis(url), points: limit, duration: window });
    return (id) => limiter.consume(id).then(() => true, () => false);
  },
};

const allows = await limiters[kind]();

async function measure(seconds) {
  const latencies = [];
  let refused = 0;
  const start = performance.now();
  async function caller() {
    for (let before = start; before < start + 1000 * seconds; ) {
      if (!(await allows(Math.floor(Math.random() * keys)))) refused += 1;
      const after = performance.now();
      latencies.push(after - before);
      before = after;
    }
  }
  await Promise.all(Array.from({ length: inFlight }, caller));
  const per_second = (1000 * latencies.length) / (performance.now() - start);
  const sorted = Float64Array.from(latencies).sort();
  const quantile = (share) => sorted[Math.floor(share * sorted.length)];
  return { refused, per_second, p50_ms: quantile(0.5), p99_ms: quantile(0.99) };
}

let filled = 0;
async function fill() {
  while (filled < keys) await allows(filled++);
}

await Promise.all(Array.from({ length: inFlight }, fill));
await measure(WARM_UP_SECONDS);
console.log(JSON.stringify(await measure(seconds)));
process.exit();
