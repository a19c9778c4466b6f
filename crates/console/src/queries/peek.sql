SELECT rl_peek($1::jsonb ->> 'rule_set', ($1 ->> 'context')::jsonb)
