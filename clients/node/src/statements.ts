import { escapeIdentifier } from "pg";

export type Statements = ReturnType<typeof statements>;

/** All the calls of the extension. Each gives one value, which is JSON as text. */
export function statements(schema: string | undefined, brief: boolean) {
  const prefix = schema === undefined ? "" : `${escapeIdentifier(schema)}.`;
  const withHeaders = `jsonb_set(decision, '{headers}', ${prefix}rl_headers(decision))`;
  return {
    batch: `SELECT ${prefix}rl_batch_text($1, ${brief ? "true" : "false"})`,
    peek: `SELECT ${withHeaders}::text FROM ${prefix}rl_peek($1, $2, $3) AS decision`,
    charge: `SELECT ${withHeaders}::text FROM ${prefix}rl_charge($1, $2, $3, $4, $5) AS decision`,
    usage: `SELECT coalesce(json_agg(usage), '[]')::text FROM ${prefix}rl_usage($1, $2) AS usage`,
    reset: `SELECT ${prefix}rl_reset($1, $2, $3)::text`,
    refund: `SELECT 'null' FROM ${prefix}rl_refund($1, $2)`,
    block: `SELECT 'null' FROM ${prefix}rl_block($1, $2, $3, $4)`,
    reserve: `SELECT jsonb_build_object('decision', ${withHeaders},
                                        'ttl', 1000 * extract(epoch FROM $5::interval))::text
              FROM ${prefix}rl_reserve($1, $2, $3, $4, $5::interval) AS decision`,
    settle: `SELECT ${prefix}rl_settle($1, $2, $3)::text`,
    cancel: `SELECT ${prefix}rl_cancel($1)::text`,
    extend: `SELECT ${prefix}rl_extend($1, $2)::text`,
  };
}
