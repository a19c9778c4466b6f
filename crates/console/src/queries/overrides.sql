-- The overrides of the rule set and of those it includes, the soonest to end first. `search` is looked for in a row
-- as the page words it, less the commas of numbers and the positions in paths. `offset` and `zone` are the reader's.
SELECT coalesce(jsonb_agg(listed), '[]')
FROM (
  SELECT rule_set, kind, match::text, rule, factor, to_limit, until, note
  FROM rate_limit.overrides
  WHERE rule_set IN (SELECT (entry).rule_set FROM reached) AND kind <> 'pause' AND (until IS NULL OR until > now())
    AND (coalesce($1 ->> 'search', '') = '' OR strpos(
      lower(regexp_replace(concat_ws(' ',
        (SELECT string_agg(name #>> '{}', '.')
         FROM jsonb_path_query(match, 'strict $.** ? (@.type() == "object").keyvalue().key') AS name),
        '=', jsonb_path_query_array(match, 'strict $.**') ->> -1,
        CASE kind WHEN 'ban' THEN 'Banned' WHEN 'exempt' THEN 'Exempt'
                  ELSE coalesce('Limit x ' || trim_scale(factor), 'Limit ' || trim_scale(to_limit)) END,
        coalesce(rule, 'all'), 'of ' || nullif(rule_set, $1 ->> 'rule_set'),
        coalesce(to_char(until AT TIME ZONE ($1 ->> 'offset')::interval, 'FMDD Mon YYYY HH24:MI:SS ') || ($1 ->> 'zone'),
                 'no end'),
        note), ',|\[\d+\]', '', 'g')),
      lower(regexp_replace($1 ->> 'search', ',|\[\d+\]', '', 'g'))) > 0)
  ORDER BY until, id
  LIMIT 51) AS listed
