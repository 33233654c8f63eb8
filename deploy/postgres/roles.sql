-- The roles, and a schema for the first of them. Run it once, in the orchestrator's database, as a
-- user who may create roles and schemas. Then set their passwords with psql's \password.

DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'orchestrator_owner', 'orchestrator_worker', 'orchestrator_backend', 'orchestrator_monitor'
    ] LOOP
        IF to_regrole(name) IS NULL THEN
            EXECUTE format('CREATE ROLE %I LOGIN', name);
        END IF;
    END LOOP;
END $$;

-- Where you are no superuser, as on managed servers, you can give a schema only to a role of yours.
GRANT orchestrator_owner TO CURRENT_USER;
CREATE SCHEMA IF NOT EXISTS orchestrator AUTHORIZATION orchestrator_owner;
