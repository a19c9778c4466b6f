/** @import { Request, RequestHandler } from "express" */
/** @import { Pool, QueryResult } from "pg" */

/**
 * @typedef {object} Decision The keys of a decision that this middleware reads.
 * @property {boolean} allowed
 * @property {string | null} failed_rule
 * @property {number | null} retry_after
 */

// In FROM, rl_consume runs once however often the select list names its result.
const DECIDE = "SELECT decision, rl_headers(decision) AS headers FROM rl_consume($1, $2) AS decision";

/**
 * Charges each request to a rule set, and answers 429 when a rule denies it.
 * A database error goes to Express's error handler, so the request is not served.
 *
 * @param {Pool} pool
 * @param {string} ruleSet
 * @param {(request: Request) => object} contextOf Builds the context from what the server trusts.
 * @returns {RequestHandler}
 */
export function rateLimit(pool, ruleSet, contextOf) {
  return async (request, response, next) => {
    /** @type {QueryResult<{decision: Decision, headers: Record<string, string>}>} */
    const result = await pool.query(DECIDE, [ruleSet, contextOf(request)]);
    const { decision, headers } = result.rows[0];

    response.set(headers);
    if (decision.allowed) {
      next();
      return;
    }
    response.status(429).json({
      message: "rate limit exceeded",
      failed_rule: decision.failed_rule,
      retry_after: decision.retry_after,
    });
  };
}
