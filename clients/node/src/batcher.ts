/** Gathers concurrent calls into `rl_batch`. */

import type { Database } from "./database.js";
import type { Decision } from "./decision.js";
import { timedOut } from "./errors.js";

/** With two batches under way, the server decides one while this process reads the other. */
const MAX_RUNNING = 2;
/** Fewer calls than this are not worth dividing between two batches. */
const MIN_SHARE = 16;
const MAX_BATCH = 1000;
/** During a stall, the waiting calls are gone through at most once in so many milliseconds. */
const EXPIRY_STEP = 10;
/** JSON of so many characters cannot nest too deeply for the server's stack. */
const MAX_SHALLOW_LENGTH = 500;

export type Answer = Decision | { readonly error: string; readonly code: string };

interface Waiter {
  readonly call: string;
  readonly resolve: (answer: Answer) => void;
  readonly reject: (error: unknown) => void;
  /** On the clock of `performance.now()`. */
  readonly deadline: number;
  timedOut: boolean;
}

function isWaiting(waiter: Waiter): boolean {
  return !waiter.timedOut;
}

/**
 * The server parses a call that is in a string by itself, so that one which jsonb cannot hold fails
 * alone. That costs a tenth of the speed. A short call with no escaped character cannot be such a one.
 */
function toElement(call: string): string {
  return call.length <= MAX_SHALLOW_LENGTH && !call.includes("\\u") ? call : JSON.stringify(call);
}

export class Batcher {
  private queue: Waiter[] = [];
  /** Not a Set, whose outgrown tables keep finished batches alive through collections. */
  private readonly running: Waiter[][] = [];
  private scheduled = false;
  /** One for all calls, since a timer costs more than the rest of a call. */
  private timer: NodeJS.Timeout | undefined;

  constructor(
    private readonly database: Database,
    private readonly statement: string,
  ) {}

  /** `call` is one call, as `toJson` writes it. */
  submit(call: string, now: number): Promise<Answer> {
    const { timeout } = this.database;
    return new Promise((resolve, reject) => {
      this.queue.push({ call, resolve, reject, deadline: now + timeout, timedOut: false });
      this.timer ??= this.expireIn(timeout);
      this.schedule();
    });
  }

  get isIdle(): boolean {
    return this.queue.length === 0 && this.running.length === 0;
  }

  /** While a call waits a statement is under way, and that keeps the process alive. */
  private expireIn(delay: number): NodeJS.Timeout {
    return setTimeout(() => this.expire(), delay).unref();
  }

  /** Fails the calls that are late. One that was never sent must not be charged later. */
  private expire(): void {
    const now = performance.now();
    let next = Infinity;
    for (const waiter of [...this.running, this.queue].flat()) {
      if (waiter.deadline > now) {
        next = Math.min(next, waiter.deadline);
      } else if (!waiter.timedOut) {
        waiter.timedOut = true;
        waiter.reject(timedOut(this.database.timeout));
      }
    }
    this.queue = this.queue.filter(isWaiting);
    clearTimeout(this.timer);
    this.timer = next < Infinity ? this.expireIn(Math.max(next - now, EXPIRY_STEP)) : undefined;
  }

  /** Calls leave at the end of this turn of the event loop, unless both batches are under way. */
  private schedule(): void {
    if (this.scheduled || this.running.length === MAX_RUNNING) return;
    this.scheduled = true;
    setImmediate(this.dispatch);
  }

  private readonly dispatch = (): void => {
    this.scheduled = false;
    if (this.queue[0] && this.queue[0].deadline <= performance.now()) this.expire();
    const calls = this.running.reduce((sum, batch) => sum + batch.length, this.queue.length);
    const share = Math.ceil(calls / MAX_RUNNING);
    const size = Math.min(Math.max(share, MIN_SHARE), MAX_BATCH);
    while (this.running.length < MAX_RUNNING && this.queue.length > 0) {
      void this.run(this.queue.splice(0, size));
    }
  };

  private async run(batch: Waiter[]): Promise<void> {
    this.running.push(batch);
    const isAnswered = await this.send(batch);
    this.running.splice(this.running.indexOf(batch), 1);
    // A batch can fail with no I/O at all, and the event loop must get its turn then.
    if (!isAnswered) return this.schedule();
    // The next batch leaves as soon as this one's callers have run, before the other one's answer is
    // read. Otherwise the two fall into step, and this process and the server wait for each other.
    this.scheduled = true;
    process.nextTick(this.dispatch);
  }

  /** Returns whether the server has answered the batch as a whole. */
  private async send(batch: Waiter[]): Promise<boolean> {
    try {
      const calls = `[${batch.map(({ call }) => toElement(call)).join()}]`;
      const answers = await this.database.query<Answer[]>(this.statement, [calls]);
      batch.forEach(({ resolve }, index) => resolve(answers[index]!));
      return true;
    } catch (error) {
      for (const { reject } of batch) reject(error);
      return false;
    }
  }
}
