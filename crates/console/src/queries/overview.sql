-- Every rule and include, in order, with its totals.
SELECT jsonb_build_object(
  'database', current_database(),
  'at', clock_timestamp(),
  'log_events', current_setting('rate_limit.log_events', true),
  'memory', (SELECT to_jsonb(memory) FROM rate_limit.memory),
  'rules', (
    SELECT coalesce(jsonb_agg(jsonb_strip_nulls(to_jsonb(rules)) || jsonb_build_object(
      'mode', lower(coalesce(rules.mode, 'enforce')),
      'allowed', coalesce(stats.allowed, 0),
      'denied', coalesce(stats.denied, 0),
      'shadow_denied', coalesce(stats.shadow_denied, 0)) ORDER BY rules.rule_set, rules.position), '[]')
    FROM rate_limit.rules
    LEFT JOIN rate_limit.stats ON (stats.rule_set, stats.rule) = (rules.rule_set, rules.name)))
