-- Building a jsonb object costs a good part of what deciding does, and most keys only take it apart
-- again. So the planner hands rl_allow's work to a twin that takes the members as they are.
-- Its COST is the sum of rl_allow's and jsonb_build_object's, so that plans stay the same.

CREATE FUNCTION rate_limit.allow(rule_set text, cost numeric, VARIADIC members "any")
  RETURNS boolean COST 2 LANGUAGE c AS 'MODULE_PATHNAME', 'rl_allow_members';
COMMENT ON FUNCTION rate_limit.allow IS
  'For the planner: rl_allow(rule_set, jsonb_build_object(members), cost).';

CREATE FUNCTION rate_limit.allow_support(internal)
  RETURNS internal STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'rl_allow_support';
COMMENT ON FUNCTION rate_limit.allow_support IS 'Planner support for rl_allow.';

DO $$
BEGIN
  EXECUTE format('ALTER FUNCTION %s.rl_allow(text, jsonb, numeric) SUPPORT rate_limit.allow_support',
                 (SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'rate_limit'));
END $$;
