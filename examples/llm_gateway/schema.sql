CREATE EXTENSION IF NOT EXISTS rate_limit;

CREATE TABLE accounts (
    id              bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    api_key_sha256  bytea NOT NULL UNIQUE,
    monthly_dollars numeric NOT NULL,
    time_zone       text NOT NULL DEFAULT 'UTC',
    subscribed_at   timestamptz NOT NULL DEFAULT now()
);

-- Dollars a token, by model. A model that is not listed is refused.
CREATE FUNCTION prices() RETURNS jsonb IMMUTABLE
RETURN jsonb '{"small": 0.000001, "large": 0.00002}';

-- What a call uses, in the two units that the rules' costs read.
CREATE FUNCTION spend(model text, tokens numeric) RETURNS jsonb IMMUTABLE
RETURN jsonb_build_object('tokens', tokens, 'dollars', rl_llm_cost(model, tokens, prices()));

SELECT rl_define('llm', '[
  {"name": "requests", "key": "{account.id}", "cost": 1,
   "policy": {"algorithm": "sliding_window", "limit": 60, "window": "1 minute"}},
  {"name": "tokens", "key": "{account.id}", "cost": "$.tokens",
   "policy": {"algorithm": "token_bucket", "capacity": 10000, "per": "1 minute"}},
  {"name": "dollars", "key": "{account.id}", "cost": "$.dollars",
   "policy": {"algorithm": "quota", "limit": "$.account.monthly_dollars", "period": "1 month",
              "time_zone": "$.account.time_zone", "anchor": "$.account.subscribed_at"}}]');
