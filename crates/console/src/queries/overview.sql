-- The names of all rule sets, and the rules of one with their totals.
, pauses AS (
  SELECT rule_set, rule, until FROM rate_limit.overrides
  WHERE kind = 'pause' AND until > now() AND rule_set IN (SELECT (entry).rule_set FROM reached))
SELECT jsonb_build_object(
  'database', current_database(),
  'at', clock_timestamp(),
  'log_events', current_setting('rate_limit.log_events', true),
  'memory', (SELECT to_jsonb(memory) FROM rate_limit.memory),
  'health', (
    SELECT to_jsonb(health) || jsonb_build_object('oldest_unsaved', extract(epoch FROM oldest_unsaved))
    FROM rate_limit.health),
  'rule_sets', (SELECT coalesce(jsonb_agg(DISTINCT rule_set ORDER BY rule_set), '[]') FROM rate_limit.rules),
  'rules', (
    SELECT coalesce(jsonb_agg(jsonb_strip_nulls(to_jsonb(entry)) || jsonb_build_object(
      'mode', mode, 'conditions', conditions, 'stats', to_jsonb(stats),
      'paused', EXISTS (SELECT FROM pauses WHERE rule_set = ANY (rule_sets) AND name = coalesce(rule, name))) ORDER BY path), '[]')
    FROM expanded
    LEFT JOIN rate_limit.stats ON (stats.rule_set, stats.rule) = (expanded.rule_set, name)),
  'pauses', (SELECT coalesce(jsonb_agg(pauses ORDER BY rule_set, rule), '[]') FROM pauses))
