CREATE EXTENSION IF NOT EXISTS rate_limit;

CREATE TABLE tenants (
    id        text PRIMARY KEY,
    served_at timestamptz NOT NULL DEFAULT '-infinity'
);
CREATE INDEX ON tenants (served_at);

CREATE TABLE jobs (
    id      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    tenant  text NOT NULL REFERENCES tenants,
    payload jsonb NOT NULL,
    run_at  timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON jobs (tenant, run_at);

-- The partner accepts 50 calls in any second. Slots are evenly spaced, but each worker can be
-- late with one call, so a second holds at most 40 + workers calls: room for ten workers.
--
-- It counts attempts, because a rollback does not take back a call that the partner received.
SELECT rl_define('partner', '[
  {"name": "pace", "key": "all", "counts": "attempts",
   "policy": {"algorithm": "shaping_leaky_bucket", "leak_rate": 40}}]');
