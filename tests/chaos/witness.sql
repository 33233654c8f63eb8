-- The checker's own copy of every version of a job and of an attempt, since erasure deletes both.
CREATE SCHEMA witness;

CREATE TABLE witness.changes (
    place bigserial, at timestamptz, of_table text, operation text, content jsonb
);

CREATE FUNCTION witness.note() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO witness.changes (at, of_table, operation, content)
    VALUES (clock_timestamp(), TG_TABLE_NAME, TG_OP, coalesce(to_jsonb(NEW), to_jsonb(OLD)));
    RETURN NULL;
END $$;

CREATE TRIGGER witness AFTER INSERT OR UPDATE OR DELETE ON orchestrator.generations
FOR EACH ROW EXECUTE FUNCTION witness.note();

CREATE TRIGGER witness AFTER INSERT OR UPDATE OR DELETE ON orchestrator.calls
FOR EACH ROW EXECUTE FUNCTION witness.note();

-- The backend's own rows, which commit together with their jobs.
CREATE TABLE public.orders (prompt text PRIMARY KEY);
