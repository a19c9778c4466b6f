-- Limits how many projects each user has. Run setup.sql first.

CREATE TABLE IF NOT EXISTS public.projects (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    owner_id uuid NOT NULL DEFAULT auth.uid(),
    name     text NOT NULL
);
ALTER TABLE public.projects ENABLE ROW LEVEL SECURITY;
DROP POLICY IF EXISTS own ON public.projects;
CREATE POLICY own ON public.projects TO authenticated USING (owner_id = auth.uid());
REVOKE ALL ON public.projects FROM anon, authenticated;
GRANT SELECT, INSERT, UPDATE, DELETE ON public.projects TO authenticated;

-- The API does not expose this schema, so only your billing code changes a plan.
CREATE SCHEMA IF NOT EXISTS private;
CREATE TABLE IF NOT EXISTS private.plans (user_id uuid PRIMARY KEY, plan text NOT NULL);

-- It runs with the writer's rights, and users may not read the plans: hence SECURITY DEFINER.
CREATE OR REPLACE FUNCTION private.plan_of(project public.projects) RETURNS jsonb
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = '' AS $$
BEGIN
    RETURN (SELECT jsonb_build_object('plan', plan) FROM private.plans WHERE user_id = project.owner_id);
END
$$;
REVOKE ALL ON FUNCTION private.plan_of FROM PUBLIC;

SELECT extensions.rl_define('projects', '[
  {"name": "projects", "key": "{owner_id}", "policy": [
    {"when": "$.plan == \"pro\"", "algorithm": "allocation", "limit": 50},
    {"algorithm": "allocation", "limit": 3}]}]');

SELECT extensions.rl_track('projects', 'public.projects', 'private.plan_of');
