-- Run on every router, with the psql variables shard0, shard1 (connection strings) and password.
-- Routers hold no state and need no rate_limit, but all must list the shards in the same order.
CREATE EXTENSION plproxy;

CREATE SERVER shards FOREIGN DATA WRAPPER plproxy
    OPTIONS (p0 :'shard0', p1 :'shard1', query_timeout '5');
CREATE USER MAPPING FOR CURRENT_USER SERVER shards OPTIONS (user 'router', password :'password');

-- Unlike hashtext, this is the same on every PostgreSQL version and processor.
CREATE FUNCTION tenant_hash(tenant text) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN ('x' || left(encode(sha256(convert_to(tenant, 'UTF8')), 'hex'), 7))::bit(28)::integer;

-- The tenant is written into the context, so the value that chose the shard is also the key.
CREATE FUNCTION tenant_consume(tenant text, rule_set text, context jsonb DEFAULT '{}', cost numeric DEFAULT 1)
RETURNS jsonb LANGUAGE plproxy SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    CLUSTER 'shards';
    RUN ON public.tenant_hash(tenant);
    SELECT rl_consume(rule_set, context || jsonb_build_object('tenant', tenant), cost);
$$;

-- Whoever may call it may spend any tenant's allowance. Grant it to the application's role.
REVOKE EXECUTE ON FUNCTION tenant_consume FROM PUBLIC;
