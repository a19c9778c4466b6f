-- Helpers that turn an LLM provider's response into a cost. They read no rule and no counter.

CREATE FUNCTION rl_llm_usage(response jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    shape text;
    field record;
    count jsonb;
    input_tokens numeric := 0;
    output_tokens numeric := 0;
    cached_tokens numeric := 0;
BEGIN
    IF response IS NULL THEN
        RAISE 'response must not be null' USING ERRCODE = 'null_value_not_allowed';
    END IF;

    shape := CASE
        -- An embedding generates nothing, and says so by a total equal to its input.
        WHEN response #> '{usage,prompt_tokens}' = response #> '{usage,total_tokens}'
             AND coalesce(response #> '{usage,completion_tokens}', 'null') = 'null' THEN 'embedding'
        WHEN response #> '{usage,prompt_tokens}' <> 'null' THEN 'chat'
        -- OpenAI Responses and Anthropic differ only in optional fields.
        WHEN response #> '{usage,input_tokens}' <> 'null' THEN 'messages'
        WHEN jsonb_typeof(response -> 'usageMetadata') = 'object' THEN 'gemini'
        WHEN jsonb_typeof(response -> 'usage_metadata') = 'object' THEN 'gemini_snake'
        WHEN response -> 'eval_count' <> 'null' OR response -> 'prompt_eval_count' <> 'null' THEN 'ollama'
    END;
    IF shape IS NULL THEN
        RAISE 'response has no token usage in a known shape' USING
            ERRCODE = 'invalid_parameter_value',
            HINT = 'Pass the whole response of OpenAI, Anthropic, Gemini, Ollama or Hugging Face.';
    END IF;

    FOR field IN
        SELECT fields.path, fields.adds_to, fields.required
        FROM (VALUES
            ('embedding',    'usage.prompt_tokens',                        '{input}'::text[], true),
            ('chat',         'usage.prompt_tokens',                        '{input}',         true),
            ('chat',         'usage.completion_tokens',                    '{output}',        true),
            ('chat',         'usage.prompt_tokens_details.cached_tokens',  '{cached}',        false),
            ('messages',     'usage.input_tokens',                         '{input}',         true),
            ('messages',     'usage.output_tokens',                        '{output}',        true),
            ('messages',     'usage.input_tokens_details.cached_tokens',   '{cached}',        false),
            ('messages',     'usage.cache_read_input_tokens',              '{input,cached}',  false),
            ('messages',     'usage.cache_creation_input_tokens',          '{input}',         false),
            ('gemini',       'usageMetadata.promptTokenCount',             '{input}',         true),
            ('gemini',       'usageMetadata.toolUsePromptTokenCount',      '{input}',         false),
            ('gemini',       'usageMetadata.candidatesTokenCount',         '{output}',        false),
            ('gemini',       'usageMetadata.thoughtsTokenCount',           '{output}',        false),
            ('gemini',       'usageMetadata.cachedContentTokenCount',      '{cached}',        false),
            ('gemini_snake', 'usage_metadata.prompt_token_count',          '{input}',         true),
            ('gemini_snake', 'usage_metadata.tool_use_prompt_token_count', '{input}',         false),
            ('gemini_snake', 'usage_metadata.candidates_token_count',      '{output}',        false),
            ('gemini_snake', 'usage_metadata.thoughts_token_count',        '{output}',        false),
            ('gemini_snake', 'usage_metadata.cached_content_token_count',  '{cached}',        false),
            ('ollama',       'prompt_eval_count',                          '{input}',         false),
            ('ollama',       'eval_count',                                 '{output}',        false),
            ('ollama',       'prompt_eval_cached_count',                   '{cached}',        false)
        ) AS fields (of_shape, path, adds_to, required)
        WHERE fields.of_shape = shape
    LOOP
        count := nullif(response #> string_to_array(field.path, '.'), 'null');
        IF count IS NULL THEN
            CONTINUE WHEN NOT field.required;
            RAISE 'response has no %', field.path USING ERRCODE = 'invalid_parameter_value';
        END IF;
        IF jsonb_typeof(count) <> 'number' OR NOT count @@ '$ >= 0 && $ == $.floor()' THEN
            RAISE '% is not a number of tokens: %', field.path, left(count::text, 80)
                USING ERRCODE = 'invalid_parameter_value';
        END IF;

        IF 'input' = ANY (field.adds_to) THEN
            input_tokens := input_tokens + trunc(count::numeric);
        END IF;
        IF 'output' = ANY (field.adds_to) THEN
            output_tokens := output_tokens + trunc(count::numeric);
        END IF;
        IF 'cached' = ANY (field.adds_to) THEN
            cached_tokens := cached_tokens + trunc(count::numeric);
        END IF;
    END LOOP;

    RETURN jsonb_build_object(
        'input_tokens', input_tokens,
        'output_tokens', output_tokens,
        'total_tokens', input_tokens + output_tokens,
        'cached_input_tokens', cached_tokens);
END
$$;

COMMENT ON FUNCTION rl_llm_usage(jsonb) IS
    'input_tokens (cached included), output_tokens, total_tokens and cached_input_tokens of an LLM provider''s response';

CREATE FUNCTION rl_llm_cost(model text, tokens numeric, weights jsonb, default_weight numeric DEFAULT NULL)
RETURNS numeric
LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE
SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    weight jsonb := weights -> model;
BEGIN
    IF num_nulls(model, tokens, weights) > 0 THEN
        RAISE '% must not be null',
            CASE WHEN model IS NULL THEN 'model' WHEN tokens IS NULL THEN 'tokens' ELSE 'weights' END
            USING ERRCODE = 'null_value_not_allowed';
    END IF;
    -- NaN sorts above Infinity, so these two tests refuse it as well.
    IF tokens < 0 OR tokens >= 'Infinity' THEN
        RAISE 'tokens must be finite and not negative: %', tokens USING ERRCODE = 'invalid_parameter_value';
    END IF;
    IF default_weight < 0 OR default_weight >= 'Infinity' THEN
        RAISE 'default_weight must be finite and not negative: %', default_weight
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    IF jsonb_typeof(weights) <> 'object' THEN
        RAISE 'weights must be an object of model names and numbers' USING ERRCODE = 'invalid_parameter_value';
    END IF;

    IF weight IS NULL THEN
        IF default_weight IS NULL THEN
            RAISE 'model "%" has no weight', model USING
                ERRCODE = 'invalid_parameter_value',
                HINT = 'Add the model to weights, or pass default_weight.';
        END IF;
        RETURN tokens * default_weight;
    END IF;
    IF jsonb_typeof(weight) <> 'number' OR weight < '0' THEN
        RAISE 'weight of model "%" must be a number and not negative: %', model, left(weight::text, 80)
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    RETURN tokens * weight::numeric;
END
$$;

COMMENT ON FUNCTION rl_llm_cost(text, numeric, jsonb, numeric) IS
    'tokens times the model''s weight; a model with no weight and no default_weight is an error';
