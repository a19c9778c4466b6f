/** Recent denials, so that a client that keeps trying does not reach the database each time. */

import type { Decision } from "./decision.js";

const MAX_SECONDS = 1;
/** The most characters of calls to keep. Past it, all are forgotten, which only costs round trips. */
const MAX_SIZE = 1_000_000;

export class Denials {
  private readonly byCall = new Map<string, { decision: Decision; until: number }>();
  private size = 0;

  get(call: string, now: number): Decision | undefined {
    const denial = this.size > 0 ? this.byCall.get(call) : undefined;
    return denial && now < denial.until ? denial.decision : undefined;
  }

  /** Counting from when the call was made, a denial is never kept past its `retry_after`. */
  add(call: string, decision: Decision, calledAt: number): void {
    if (this.size > MAX_SIZE) this.clear();
    if (!this.byCall.has(call)) this.size += call.length;
    const seconds = Math.min(decision.retry_after ?? MAX_SECONDS, MAX_SECONDS);
    this.byCall.set(call, { decision, until: calledAt + 1000 * seconds });
  }

  clear(): void {
    this.byCall.clear();
    this.size = 0;
  }
}
