-- The rule set $1 and all that it includes.
WITH RECURSIVE members (rule_set) AS (
  SELECT $1::text COLLATE "C"
  UNION
  SELECT rules.include COLLATE "C" FROM rate_limit.rules JOIN members USING (rule_set) WHERE rules.include IS NOT NULL)
