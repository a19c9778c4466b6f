-- One call from the tester. The setting tells the page whether the call will also turn up among the events.
SELECT jsonb_build_object(
  'decision', decision,
  'at', clock_timestamp(),
  'log_events', current_setting('rate_limit.log_events'))
FROM rl_consume($1, $2::text::jsonb, $3::text::numeric) AS decision
