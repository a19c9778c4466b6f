-- The totals of each rule set, and then of each rule. A rule set that has had no call is at zero.
SELECT json_build_object(
  'session', pg_backend_pid(),
  'totals', coalesce(json_agg(json_build_array(
    json_build_object('rule_set', rule_set, 'rule', rule),
    json_build_object('allowed', allowed, 'denied', denied, 'shadow', shadow, 'errors', errors))
    ORDER BY rule IS NOT NULL), '[]'))
FROM (
  SELECT rule_set, NULL, coalesce(allowed, 0), coalesce(denied, 0), 0, coalesce(errors, 0)
  FROM (SELECT DISTINCT rule_set FROM rate_limit.rules) AS defined LEFT JOIN rate_limit.calls USING (rule_set)
  UNION ALL
  SELECT rule_set, rule, allowed, denied, shadow_denied, errors FROM rate_limit.stats
) AS totals (rule_set, rule, allowed, denied, shadow, errors)
