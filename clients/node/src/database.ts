/** Statements on the limiter's own connections, each within a time-out. */

import { createHash } from "node:crypto";
import type { ClientBase, DatabaseError, PoolClient } from "pg";

import type { Connections } from "./connections.js";
import { RateLimitError, RateLimitUnavailable } from "./errors.js";
import { within } from "./time.js";

/** Connection trouble, lack of resources, shutdown or cancellation, I/O errors, lock time-outs. */
const OUTAGE = /^(08|53|57|58|55P03)/;
/** A prepared statement is missing, or is there already. Nothing has been run. */
const MISPREPARED = new Set(["26000", "42P05"]);
/** No such function, or no such schema. */
const NOT_INSTALLED = new Set(["42883", "3F000"]);
const HOW_TO_INSTALL = "Create or update the extension rate_limit, or name its schema in the option schema.";

const NO_OP = "SELECT 'null'";
const CANCEL_OVERDUE = `
  SELECT pg_cancel_backend(pid) FROM pg_stat_activity
  WHERE usename = session_user AND datname = current_database() AND state = 'active'
    AND starts_with(query, $1) AND query_start < clock_timestamp() - $2::float8 * interval '1 ms'`;

interface Statement {
  readonly text: string;
  /** With no name, a statement needs nothing of a pooler. */
  readonly name?: string;
}

/** Runs a statement whose one value is JSON as text, which no type parser of the application's touches. */
export async function fetchJson<T>(client: ClientBase, { text, name }: Statement, values: unknown[]) {
  const { rows } = await client.query<[string]>({ name, text, values, rowMode: "array" });
  // The result is long-lived, and would keep the text alive through collections.
  return JSON.parse(rows.pop()![0]) as T;
}

export class Database {
  /** Starts each statement, so that one whose caller has given up can be told in `pg_stat_activity`. */
  private readonly label: string;
  /** By their text, until a pooler turns out not to keep prepared statements. */
  private prepared: Map<string, Statement> | undefined = new Map();
  private hasOverdue = false;
  /** How many statements are waiting for a connection or an answer. */
  running = 0;

  constructor(
    private readonly connections: Connections,
    readonly timeout: number,
  ) {
    this.label = `/* pg-rate-limit, ${timeout} ms */ `;
  }

  /** Connecting and running may each take the time-out. Throws only the package's own errors. */
  async query<T>(text: string, values: unknown[]): Promise<T> {
    this.running += 1;
    let client: PoolClient | undefined;
    try {
      client = await this.connections.acquire();
      if (this.hasOverdue) await within(this.timeout, this.cancelOverdue(client));
      const answer = await within(this.timeout, this.fetch<T>(client, text, values));
      this.connections.release(client);
      return answer;
    } catch (error) {
      throw client ? this.giveUp(client, text, error) : error;
    } finally {
      this.running -= 1;
    }
  }

  private async fetch<T>(client: PoolClient, text: string, values: unknown[]): Promise<T> {
    try {
      return await fetchJson<T>(client, this.statement(text), values);
    } catch (error) {
      if (!MISPREPARED.has((error as DatabaseError).code ?? "")) throw error;
      this.prepared = undefined;
      return fetchJson<T>(client, this.statement(text), values);
    }
  }

  private statement(sql: string): Statement {
    const known = this.prepared?.get(sql);
    if (known) return known;
    const text = this.label + sql;
    if (!this.prepared) return { text };
    // Behind a pooler, another process may have prepared the name. It then has the same text.
    const name = `rate_limit_${createHash("sha256").update(text).digest("hex").slice(0, 32)}`;
    this.prepared.set(sql, { text, name });
    return { text, name };
  }

  /** Lets go of the connection on which a statement has failed, and returns the error to throw. */
  private giveUp(client: PoolClient, text: string, error: unknown): Error {
    const { severity, code, message } = error as Partial<DatabaseError>;
    // Supavisor reports its own failures as FATAL, with the code of an internal error.
    const isAlive = severity !== undefined && severity !== "FATAL" && severity !== "PANIC";
    if (isAlive && code !== undefined && !OUTAGE.test(code)) {
      this.connections.release(client);
      const remedy = NOT_INSTALLED.has(code) ? `. ${HOW_TO_INSTALL}` : "";
      return new RateLimitError(String(message) + remedy, code, { cause: error });
    }
    this.connections.discard(client);
    if (!(error instanceof RateLimitUnavailable)) return new RateLimitUnavailable(error);
    this.hasOverdue = true;
    // Whichever statement gets a connection first does the cancelling. This makes sure there is one.
    if (text !== NO_OP) this.query(NO_OP, []).catch(() => {});
    return error;
  }

  /**
   * A backend that waits for a lock or a standby does not notice that its client has left. Without
   * this before the next statement, each time-out of a long stall would leave one behind, until the
   * server had no more.
   */
  private async cancelOverdue(client: PoolClient): Promise<void> {
    this.hasOverdue = false;
    // A role that may not cancel must still be able to decide.
    await client.query(CANCEL_OVERDUE, [this.label, this.timeout]).catch(() => {});
  }
}
