-- One call from the tester. Only a reservation can hold a slot of a concurrency rule, and it does so for `hold`.
-- The setting tells the page whether the call will also turn up among the events.
SELECT jsonb_build_object(
  'decision', CASE WHEN hold IS NULL THEN rl_consume(rule_set, context::jsonb, cost)
                   ELSE rl_reserve(rule_set, context::jsonb, cost, ttl => hold) - 'reservation' END,
  'at', clock_timestamp(),
  'log_events', current_setting('rate_limit.log_events'))
FROM jsonb_to_record($1) AS call (rule_set text, context text, cost numeric, hold interval)
