/** Statements on the limiter's own connections, each within a time-out. */

import { createHash } from "node:crypto";
import net from "node:net";
import pg from "pg";

import { RateLimitError, RateLimitUnavailable, timedOut } from "./errors.js";

/** Connection trouble, lack of resources, shutdown or cancellation, I/O errors, lock time-outs. */
const OUTAGE = /^(08|53|57|58|55P03)/;
const CANCEL_REQUEST_CODE = 80877102;

/** A prepared statement is missing, or is there already. Nothing has been run. */
const MISPREPARED = new Set(["26000", "42P05"]);

/**
 * Runs a statement whose one value is JSON as text, which no type parser of the application's
 * touches. With no name, it needs nothing of a pooler.
 */
export async function fetchJson<T>(
  client: pg.ClientBase,
  text: string,
  values: unknown[],
  name?: string,
) {
  const { rows } = await client.query<[string]>({ name, text, values, rowMode: "array" });
  // The result is long-lived, and would keep the text alive through collections.
  return JSON.parse(rows.pop()![0]) as T;
}

export class Database {
  /** The statements' names, until a pooler turns out not to keep prepared statements. */
  private names: Map<string, string> | undefined = new Map();

  constructor(
    private readonly pool: pg.Pool,
    readonly timeout: number,
  ) {}

  async query<T>(text: string, values: unknown[]): Promise<T> {
    let timer: NodeJS.Timeout | undefined;
    const deadline = new Promise<never>((_, reject) => {
      timer = setTimeout(() => reject(timedOut(this.timeout)), this.timeout);
    });
    try {
      return await this.run<T>(await this.connect(deadline), text, values, deadline);
    } finally {
      clearTimeout(timer);
    }
  }

  private async connect(deadline: Promise<never>): Promise<pg.PoolClient> {
    const connecting = this.pool.connect();
    try {
      return await Promise.race([connecting, deadline]);
    } catch (error) {
      connecting.then((client) => client.release(), ignore);
      throw error instanceof RateLimitUnavailable ? error : new RateLimitUnavailable(error);
    }
  }

  private async run<T>(
    client: pg.PoolClient,
    text: string,
    values: unknown[],
    deadline: Promise<never>,
  ): Promise<T> {
    // A lost connection fails the statement, and is also an event that must have a listener.
    client.on("error", ignore);
    const release = (destroy: boolean) => {
      client.release(destroy);
      client.off("error", ignore);
    };
    try {
      const answer = await Promise.race([this.fetch<T>(client, text, values), deadline]);
      release(false);
      return answer;
    } catch (error) {
      if (error instanceof RateLimitUnavailable) {
        cancel(client, this.timeout, () => release(true));
        throw error;
      }
      const { severity, code, message } = error as Partial<pg.DatabaseError>;
      const refused = severity !== undefined && code !== undefined && !OUTAGE.test(code);
      release(!refused);
      throw refused
        ? new RateLimitError(String(message), code, { cause: error })
        : new RateLimitUnavailable(error);
    }
  }

  private async fetch<T>(client: pg.PoolClient, text: string, values: unknown[]): Promise<T> {
    // Behind a pooler, another process may have prepared the name. It then has the same text.
    if (this.names && !this.names.has(text)) {
      this.names.set(text, `rate_limit_${createHash("sha256").update(text).digest("hex").slice(0, 32)}`);
    }
    try {
      return await fetchJson<T>(client, text, values, this.names?.get(text));
    } catch (error) {
      if (!MISPREPARED.has((error as pg.DatabaseError).code ?? "")) throw error;
      this.names = undefined;
      return fetchJson<T>(client, text, values);
    }
  }
}

function ignore(): void {}

/**
 * Sends the protocol's CancelRequest, for which node-postgres has no public call. A waiting backend
 * does not notice that its client has left, so without this each time-out would leave one behind.
 */
function cancel(client: pg.PoolClient, timeout: number, done: () => void): void {
  const { host, port, processID, secretKey } = client as unknown as pg.Client & {
    processID: number;
    secretKey: number;
  };
  const request = Buffer.alloc(16);
  [request.length, CANCEL_REQUEST_CODE, processID, secretKey].forEach((word, index) =>
    request.writeInt32BE(word, 4 * index),
  );
  const socket = net.connect(host.startsWith("/") ? { path: `${host}/.s.PGSQL.${port}` } : { host, port });
  socket.setTimeout(timeout, () => socket.destroy());
  socket.on("error", ignore).on("close", done).resume().write(request);
}
