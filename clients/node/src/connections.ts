/** Hands out connections that are known to be alive, to the first host that answers. */

import { Pool, type PoolClient, type PoolConfig } from "pg";

import { RateLimitUnavailable } from "./errors.js";
import { within } from "./time.js";

export type Connection = string | PoolConfig | Pool;

const OWN_POOL_SIZE = 4;
/** A NAT or a firewall may have dropped a connection that has been idle for so many milliseconds. */
const TRUSTED_IDLE_TIME = 1000;
/** The part of the time-out that a ping may take. The rest is for a new connection and the call. */
const PING_SHARE = 1 / 3;

export class Connections {
  /** One for each host. */
  private readonly pools: Pool[];
  private readonly isBorrowed: boolean;
  /** The index of the pool that gave the latest connection. */
  private current = 0;
  private readonly releasedAt = new WeakMap<PoolClient, number>();
  /** Released in this turn of the event loop. Under load the next batch takes one, and skips the pool. */
  private readonly spares: PoolClient[] = [];

  constructor(
    connection: Connection,
    private readonly timeout: number,
    onError: (error: RateLimitUnavailable) => void,
  ) {
    const given = typeof connection === "string" ? { connectionString: connection } : connection;
    this.isBorrowed = "connect" in given;
    this.pools = "connect" in given ? [given] : ownPools(given, timeout);
    for (const pool of this.pools) {
      // With no listener, an idle connection that the server closes would end the process.
      pool.on("error", (error) => onError(new RateLimitUnavailable(error.message)));
    }
  }

  /** Throws only `RateLimitUnavailable`. */
  async acquire(): Promise<PoolClient> {
    const spare = this.spares.pop();
    if (spare && this.isTrusted(spare)) return spare;
    // A process can be frozen in the middle of a turn, as on AWS Lambda.
    spare?.release();
    const connecting = this.fromAnyHost();
    try {
      return await within(this.timeout, connecting);
    } catch (error) {
      connecting.then((client) => this.release(client), ignore);
      throw error instanceof RateLimitUnavailable ? error : new RateLimitUnavailable(error);
    }
  }

  release(client: PoolClient): void {
    this.releasedAt.set(client, performance.now());
    if (this.pools.some((pool) => pool.waitingCount > 0)) return client.release();
    if (this.spares.push(client) === 1) setImmediate(this.returnSpares);
  }

  discard(client: PoolClient): void {
    client.release(true);
  }

  async close(): Promise<void> {
    if (!this.isBorrowed) await Promise.all(this.pools.map((pool) => pool.end()));
  }

  private readonly returnSpares = (): void => {
    for (const client of this.spares.splice(0)) client.release();
  };

  private isTrusted(client: PoolClient): boolean {
    return performance.now() - (this.releasedAt.get(client) ?? -Infinity) < TRUSTED_IDLE_TIME;
  }

  private async fromAnyHost(): Promise<PoolClient> {
    const first = this.current;
    for (let failures = 0; ; failures++) {
      const host = (first + failures) % this.pools.length;
      try {
        const client = await this.fromPool(this.pools[host]!);
        this.current = host;
        return client;
      } catch (error) {
        if (failures + 1 === this.pools.length) throw error;
      }
    }
  }

  /** A call cannot be sent twice, since it might be charged twice. So a ping goes first, if in doubt. */
  private async fromPool(pool: Pool): Promise<PoolClient> {
    for (let hasLostOne = false; ; hasLostOne = true) {
      const client = await pool.connect();
      if (!this.releasedAt.has(client)) return this.adopt(client);
      if (this.isTrusted(client)) return client;
      // What has dropped one idle connection has dropped the others, and there is no time to ask each.
      if (!hasLostOne && (await this.answersPing(client))) return client;
      this.discard(client);
    }
  }

  private answersPing(client: PoolClient): Promise<boolean> {
    return within(this.timeout * PING_SHARE, client.query("SELECT")).then(
      () => true,
      () => false,
    );
  }

  private async adopt(client: PoolClient): Promise<PoolClient> {
    // A lost connection fails the statement, and is also an event that must have a listener.
    client.on("error", ignore);
    if (this.pools.length === 1) return client;
    try {
      const standby = client.query("SELECT WHERE pg_is_in_recovery()");
      const { rowCount } = await within(this.timeout / this.pools.length, standby);
      if (rowCount !== 0) throw new Error("the server is a standby");
      return client;
    } catch (error) {
      this.discard(client);
      throw error;
    }
  }
}

/** The hosts share the time-out, so that a silent one leaves time for the next. */
function ownPools(config: PoolConfig, timeout: number): Pool[] {
  const urls = config.connectionString ? splitHosts(config.connectionString) : [undefined];
  const defaults = {
    max: OWN_POOL_SIZE,
    connectionTimeoutMillis: timeout / urls.length,
    allowExitOnIdle: true,
  };
  return urls.map((connectionString) => new Pool({ ...defaults, ...config, connectionString }));
}

/** A URL for each host of libpq's `postgresql://one,two:5433/db`, which node-postgres does not read. */
function splitHosts(url: string): string[] {
  const [, before, hosts, after] = /^([^/]*\/\/(?:[^/?]*@)?)([^/?]*)(.*)$/s.exec(url) ?? [];
  return hosts ? hosts.split(",").map((host) => before + host + after) : [url];
}

function ignore(): void {}
