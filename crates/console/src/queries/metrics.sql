SELECT (SELECT coalesce(jsonb_agg(stats), '[]') FROM rate_limit.stats), counters::bigint, used_bytes::bigint, reserved_bytes::bigint
FROM rate_limit.memory
