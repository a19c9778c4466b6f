-- The extension's code reads and writes these tables by the position of each column.

-- From here on, nothing that a role has put into the extension's schema can stand in for a built-in.
SET LOCAL search_path = pg_catalog, pg_temp;

DO $$
BEGIN
  -- A schema of this name that someone else made is an error, unless it was chosen on purpose.
  IF (SELECT nspname FROM pg_namespace JOIN pg_extension ON extnamespace = pg_namespace.oid
      WHERE extname = 'rate_limit') <> 'rate_limit' THEN
    CREATE SCHEMA rate_limit;
    COMMENT ON SCHEMA rate_limit IS 'The tables and views of the rate_limit extension.';
  END IF;
END $$;

CREATE TABLE rate_limit.rules (
  rule_set        text COLLATE "C" NOT NULL,
  position        integer NOT NULL,
  name            text,
  key             text,
  policy          jsonb,
  cost            jsonb,
  "when"          text,
  counts          text,
  storage         text,
  block_for       text,
  mode            text,
  include         text COLLATE "C",
  default_storage text,
  description     text,
  first_storage   text
) USING heap;
-- That names are unique is checked by a trigger, since included rules count too.
CREATE INDEX rules_rule_set_idx ON rate_limit.rules (rule_set);
CREATE INDEX rules_include_idx ON rate_limit.rules (include);
-- An include has no name, so there is no primary key for a publication to use.
ALTER TABLE rate_limit.rules REPLICA IDENTITY FULL;
COMMENT ON TABLE rate_limit.rules IS
  'One row for each rule or include. Whoever may insert, update and delete here is an administrator.';
COMMENT ON COLUMN rate_limit.rules.position IS 'The order within the rule set. Defaults to last.';
COMMENT ON COLUMN rate_limit.rules.include IS 'The rule set that this row stands for, in place of a rule.';
COMMENT ON COLUMN rate_limit.rules.default_storage IS
  'Where a rule that names no storage keeps its counters. Maintained by the extension.';
COMMENT ON COLUMN rate_limit.rules.first_storage IS
  'Where a rule kept its counters before its storage was edited. Maintained by the extension.';

CREATE TYPE rate_limit.role;
CREATE FUNCTION rate_limit.role_in(cstring) RETURNS rate_limit.role
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_in';
CREATE FUNCTION rate_limit.role_out(rate_limit.role) RETURNS cstring
  STABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_out';
CREATE FUNCTION rate_limit.role_recv(internal) RETURNS rate_limit.role
  STABLE STRICT LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_recv';
CREATE FUNCTION rate_limit.role_send(rate_limit.role) RETURNS bytea
  STABLE STRICT PARALLEL SAFE LANGUAGE c AS 'MODULE_PATHNAME', 'rl_role_send';
CREATE TYPE rate_limit.role (LIKE = oid, INPUT = rate_limit.role_in, OUTPUT = rate_limit.role_out,
                             RECEIVE = rate_limit.role_recv, SEND = rate_limit.role_send);
CREATE CAST (rate_limit.role AS oid) WITHOUT FUNCTION AS IMPLICIT;
CREATE CAST (rate_limit.role AS regrole) WITHOUT FUNCTION AS ASSIGNMENT;
CREATE CAST (regrole AS rate_limit.role) WITHOUT FUNCTION AS ASSIGNMENT;
COMMENT ON TYPE rate_limit.role IS
  'Like regrole, but always dumped and replicated by name. A name that no role has stands for nobody.';
COMMENT ON FUNCTION rate_limit.role_in IS 'Reads a rate_limit.role.';
COMMENT ON FUNCTION rate_limit.role_out IS 'Writes a rate_limit.role.';
COMMENT ON FUNCTION rate_limit.role_recv IS 'Reads a rate_limit.role in binary mode.';
COMMENT ON FUNCTION rate_limit.role_send IS 'Writes a rate_limit.role in binary mode.';

CREATE TABLE rate_limit.grants (
  rule_set text COLLATE "C",
  role     rate_limit.role,
  manage   boolean NOT NULL,
  CONSTRAINT grants_pkey PRIMARY KEY (rule_set, role)
) USING heap;
COMMENT ON TABLE rate_limit.grants IS 'Who may use which rule set. See rl_grant and rl_revoke.';

CREATE TABLE rate_limit.generations (
  rule_set          text COLLATE "C" CONSTRAINT generations_pkey PRIMARY KEY,
  generation        bigint NOT NULL,
  stored_rule_set   text,
  stored_generation bigint,
  stored_rules      jsonb,
  cleared           jsonb,
  removed           jsonb,
  is_replicated     boolean
) USING heap;
COMMENT ON TABLE rate_limit.generations IS
  'Tells a rule set from dropped ones of the same name, whose counters it must not inherit.';
COMMENT ON COLUMN rate_limit.generations.cleared IS
  'The latest times that rl_clear gave rules new counters, by their stored names.';
COMMENT ON COLUMN rate_limit.generations.removed IS
  'Where removed rules kept their counters, so that a rule that is put back finds them.';
COMMENT ON COLUMN rate_limit.generations.is_replicated IS
  'The row has come from a publisher, so it stays when the first copy replaces its rule set.';
COMMENT ON COLUMN rate_limit.generations.stored_rule_set IS
  'For a renamed rule set, the name that its counters are stored under, with stored_generation.';
COMMENT ON COLUMN rate_limit.generations.stored_rules IS
  'For each name that a rule was renamed to or from, the name that its counters are stored under.';

-- Spare room in each page, and no index on expires_at, let updates stay on their page.
CREATE UNLOGGED TABLE rate_limit.unlogged_counters (
  id         uuid CONSTRAINT unlogged_counters_pkey PRIMARY KEY,
  expires_at timestamptz NOT NULL,
  generation bigint NOT NULL,
  rule_set   text NOT NULL,
  rule       text NOT NULL,
  key        text NOT NULL,
  state      bytea NOT NULL
) USING heap WITH (fillfactor = 70);
COMMENT ON TABLE rate_limit.unlogged_counters IS
  'Counters that a crash erases. Shared memory may be ahead: see the view rate_limit.usage.';

CREATE TABLE rate_limit.logged_counters (
  LIKE rate_limit.unlogged_counters,
  CONSTRAINT logged_counters_pkey PRIMARY KEY (id)
) USING heap WITH (fillfactor = 70);
COMMENT ON TABLE rate_limit.logged_counters IS
  'Counters that survive a crash. Shared memory may be ahead: see the view rate_limit.usage.';

CREATE INDEX unlogged_counters_rule_set_idx ON rate_limit.unlogged_counters (rule_set COLLATE "C");
CREATE INDEX logged_counters_rule_set_idx ON rate_limit.logged_counters (rule_set COLLATE "C");

-- A long sliding log is rewritten often, and hardly compresses.
ALTER TABLE rate_limit.unlogged_counters ALTER state SET STORAGE EXTERNAL;
ALTER TABLE rate_limit.logged_counters ALTER state SET STORAGE EXTERNAL;

CREATE TABLE rate_limit.reservations (
  id         uuid CONSTRAINT reservations_pkey PRIMARY KEY,
  expires_at timestamptz NOT NULL,
  generation bigint NOT NULL,
  rule_set   text NOT NULL,
  state      bytea NOT NULL
) USING heap WITH (fillfactor = 90);
COMMENT ON TABLE rate_limit.reservations IS
  'What rl_reserve has charged, until a day after its ttl, and the ids that rl_credit has had.';

-- A commit adds a record here for each logged counter that it changes, so it waits for no other.
-- Records are deleted within seconds, so vacuum comes early. It must never lock commits out to
-- shorten the file.
CREATE TABLE rate_limit.journal (
  id         uuid,
  sequence   bigint,
  generation bigint NOT NULL,
  rule_set   text NOT NULL,
  rule       text NOT NULL,
  key        text NOT NULL,
  change     bytea NOT NULL,
  CONSTRAINT journal_pkey PRIMARY KEY (id, sequence)
) USING heap WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000,
                   autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false);
COMMENT ON TABLE rate_limit.journal IS
  'Committed changes that the rows of rate_limit.logged_counters do not have yet.';

CREATE FUNCTION rate_limit.follow_edit() RETURNS trigger
  LANGUAGE c AS 'MODULE_PATHNAME', 'rl_follow_edit';
COMMENT ON FUNCTION rate_limit.follow_edit IS
  'Checks plain SQL on the extension''s tables, and keeps what is cached of them up to date.';

-- The tables that are dumped get further triggers in privileges.sql.
CREATE TRIGGER after_statement AFTER INSERT OR UPDATE OR DELETE ON rate_limit.rules
  EXECUTE FUNCTION rate_limit.follow_edit();
ALTER TABLE rate_limit.rules ENABLE ALWAYS TRIGGER after_statement;
CREATE TRIGGER before_statement BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON rate_limit.unlogged_counters
  EXECUTE FUNCTION rate_limit.follow_edit();
ALTER TABLE rate_limit.unlogged_counters ENABLE ALWAYS TRIGGER before_statement;

-- A dump made of INSERTs is checked row by row, so an include comes after all that it leads to.
SELECT pg_extension_config_dump('rate_limit.rules', $$
  ORDER BY (WITH RECURSIVE below (rule_set, depth) AS (
              SELECT rules.include, 0
              UNION
              SELECT next.include, depth + 1 FROM below JOIN rate_limit.rules next USING (rule_set))
            SELECT max(depth) FROM below)$$);
SELECT pg_extension_config_dump('rate_limit.grants', 'WHERE role IN (SELECT oid FROM pg_catalog.pg_roles)');
-- Until the row of a set's new name is there, that of its old name says that it has been dropped.
SELECT pg_extension_config_dump('rate_limit.generations', 'ORDER BY stored_rule_set IS NULL');
SELECT pg_extension_config_dump('rate_limit.logged_counters', '');
SELECT pg_extension_config_dump('rate_limit.reservations', '');
SELECT pg_extension_config_dump('rate_limit.journal', '');
