/** Calls the extension for the limiter, its reservations and the stores, and deals with outages. */

import { setTimeout as sleep } from "node:timers/promises";
import type { ClientBase } from "pg";

import { type Answer, Batcher } from "./batcher.js";
import { type Connection, Connections } from "./connections.js";
import { Database, fetchJson } from "./database.js";
import { ALLOWED_UNCHECKED, type Decision } from "./decision.js";
import { RateLimitError, RateLimitUnavailable } from "./errors.js";
import { checkOptions } from "./options.js";
import { type Statements, statements } from "./statements.js";
import { MAX_DELAY, within } from "./time.js";

export interface LimiterOptions {
  /** Milliseconds that a call may take, connecting included. The default is 1,000. */
  timeout?: number;
  /** Allows calls while the database is down or slow. Other errors are still thrown. */
  allowWhenUnavailable?: boolean;
  /** Hears of outages and failed clean-ups, at most once a second. The default logs them. */
  onError?: (error: unknown) => void;
  /** The extension's schema, if it is not on the role's `search_path`. */
  schema?: string;
  /** Whether `consume` and `enforce` leave out `rules`, which is faster. The default is true. */
  brief?: boolean;
}

const REPORT_INTERVAL = 1000;
const CLOSING_POLL_INTERVAL = 10;

export class Client {
  private readonly connections: Connections;
  private readonly database: Database;
  private readonly batcher: Batcher;
  private readonly sql: Statements;
  private reportedAt = -Infinity;

  constructor(
    connection: Connection,
    private readonly options: LimiterOptions,
  ) {
    checkOptions(options, ["timeout", "allowWhenUnavailable", "onError", "schema", "brief"]);
    const { timeout = 1000, schema, brief = true } = options;
    if (!(typeof timeout === "number" && timeout > 0 && timeout <= MAX_DELAY)) {
      throw new RangeError("timeout must be a positive number of milliseconds");
    }
    this.sql = statements(schema, brief);
    this.connections = new Connections(connection, timeout, this.report);
    this.database = new Database(this.connections, timeout);
    this.batcher = new Batcher(this.database, this.sql.batch);
  }

  /** Decides a call, given as JSON, in one batch with those that arrive with it. */
  decide(call: string, now = performance.now()): Promise<Decision> {
    return this.batcher
      .submit(call, now)
      .then(toDecision, (error) => this.tolerate(error) ?? ALLOWED_UNCHECKED);
  }

  async decideIn(transaction: ClientBase, call: string): Promise<Decision> {
    const [answer] = await this.require<[Answer]>("batch", [JSON.stringify([call])], transaction);
    return toDecision(answer);
  }

  /** Gives undefined in an outage that the application allows. */
  attempt<T>(statement: keyof Statements, values: unknown[]): Promise<T | undefined> {
    return this.require<T>(statement, values).catch((error) => this.tolerate(error));
  }

  /** Throws in every outage. */
  require<T>(statement: keyof Statements, values: unknown[], transaction?: ClientBase): Promise<T> {
    const text = this.sql[statement];
    if (transaction) return fetchJson<T>(transaction, { text }, values);
    return within(this.database.timeout, this.database.query<T>(text, values));
  }

  readonly report = (error: unknown): void => {
    const now = performance.now();
    if (now - this.reportedAt < REPORT_INTERVAL) return;
    this.reportedAt = now;
    (this.options.onError ?? console.error)(error);
  };

  async close(): Promise<void> {
    // By then, every call that was made before this has been answered or has failed.
    const deadline = performance.now() + this.database.timeout;
    const isIdle = () => this.batcher.isIdle && this.database.running === 0;
    while (!isIdle() && performance.now() < deadline) await sleep(CLOSING_POLL_INTERVAL);
    await this.connections.close();
  }

  /** Throws the error again, unless it is an outage that the application allows. */
  private tolerate(error: unknown): undefined {
    if (!(error instanceof RateLimitUnavailable)) throw error;
    this.report(error);
    if (!this.options.allowWhenUnavailable) throw error;
  }
}

function toDecision(answer: Answer): Decision {
  if ("error" in answer) throw new RateLimitError(answer.error, answer.code);
  return answer;
}
