-- How a worker ends a lease. A live job is one row, in `queue` or in `leases`,
-- and whoever deletes that row decides what happens next.

CREATE TYPE settlement AS (
    id uuid, token uuid, outcome text, billed text, cost numeric, cost_status text,
    outputs_made integer, input_tokens bigint, output_tokens bigint, latency_ms bigint,
    attempt_error jsonb, counted boolean, wait float8, isolated boolean, usage jsonb,
    request_id text, remote_ended boolean,
    status text, error jsonb, outputs jsonb, warnings jsonb,
    lane text, delay float8, to_back boolean
);

-- Says whether the job is unfinished. If it is, it will be sent on that channel when it ends.
CREATE FUNCTION await_job(job uuid, of_owner text, on_channel text) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO waiters SELECT id, on_channel, now() FROM generations
    WHERE id = job AND owner = coalesce(of_owner, owner) AND final_status IS NULL
    ON CONFLICT (generation_id, channel) DO UPDATE SET since = excluded.since;
    RETURN FOUND;
END $$;

-- Any role can listen on the shared channel, so that one gets only ids.
CREATE FUNCTION announce_finished(ids uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    waiter record;
BEGIN
    PERFORM add_deliveries(ids);
    -- A payload holds less than 8,000 bytes.
    FOR waiter IN DELETE FROM waiters WHERE generation_id = ANY (ids)
                  RETURNING channel, describe(generation_id)::text AS job
    LOOP
        IF octet_length(waiter.job) < 7900 THEN
            PERFORM pg_notify(waiter.channel, waiter.job);
        END IF;
    END LOOP;
    FOR i IN 1 .. coalesce(cardinality(ids), 0) BY 200 LOOP
        PERFORM pg_notify('orchestrator_finished', array_to_string(ids[i:i + 199], ' '));
    END LOOP;
END $$;

-- Folds a refusal that spent no attempt into an earlier one like it, so that a long outage
-- does not grow the job's history. Returns how many that makes, or NULL if there was none.
CREATE FUNCTION fold_repeat(l leases, s settlement) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    total integer;
BEGIN
    UPDATE calls SET repeats = repeats + 1, error = s.attempt_error, request_id = s.request_id
    WHERE generation_id = l.id AND NOT counted AND provider = l.provider AND model = l.model
      AND error -> 'code' = s.attempt_error -> 'code'
    RETURNING repeats INTO total;
    IF FOUND THEN
        DELETE FROM calls WHERE generation_id = l.id AND number = l.attempts;
    END IF;
    RETURN total;
END $$;

-- All that follows from an attempt, but for writing down its result and its job's.
CREATE FUNCTION end_lease(l leases, s settlement) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    refusals integer;
BEGIN
    IF l.polled AND NOT s.remote_ended THEN
        PERFORM disown_attempt(l);
    END IF;
    IF NOT s.counted AND s.attempt_error ->> 'code' = 'worker_lost' THEN
        -- Its worker gave it back, so there was no attempt to speak of.
        DELETE FROM calls WHERE generation_id = l.id AND number = l.attempts;
        refusals := 0;
    ELSIF NOT s.counted THEN
        refusals := fold_repeat(l, s);
    END IF;
    IF NOT s.isolated THEN
        PERFORM record_result(l, s.attempt_error, s.wait);
    END IF;
    -- A job that is refused time and again may itself be the cause. It sits out longer than the
    -- pause, so that other jobs get through and end the doubling.
    IF refusals >= 3 AND s.attempt_error ->> 'code' = 'rate_limited' THEN
        SELECT least(extract(epoch FROM paused_until - paused_at) * (refusals - 1), 120) INTO s.delay
        FROM circuits WHERE provider = l.provider AND model = l.model AND key_id = '*';
    END IF;

    IF s.status IS NULL THEN
        l.attempts := l.attempts - (refusals IS NOT NULL)::integer;
        INSERT INTO queue (id, lane, priority, owner, ready_at, attempts, spent, deadline,
                           quotes, expires_at, parked_until)
        VALUES (l.id, s.lane, l.priority, l.owner,
                CASE WHEN s.to_back THEN clock_timestamp() ELSE l.ready_at END,
                l.attempts, l.spent + s.counted::integer, l.deadline, l.quotes,
                least(l.deadline, CASE WHEN l.attempts = 0 THEN l.ready_at + make_interval(
                    secs => (spec_of(l.lane) ->> 'queue_timeout')::float8) END),
                CASE WHEN s.delay > 0 THEN clock_timestamp() + make_interval(secs => s.delay) END);
        PERFORM pg_notify('orchestrator_work', ''), tell_watchers(l, '{"failed": true}');
    END IF;
END $$;

-- The row of a refusal that was folded is gone by now, and so is left out.
CREATE FUNCTION write_results(results settlement[], attempts integer[]) RETURNS uuid[]
LANGUAGE plpgsql AS $$
DECLARE
    finished uuid[];
BEGIN
    UPDATE calls c
    SET outcome = s.outcome, counted = s.counted, billed = s.billed, cost = s.cost,
        cost_status = s.cost_status, outputs = s.outputs_made, input_tokens = s.input_tokens,
        output_tokens = s.output_tokens, latency_ms = s.latency_ms, error = s.attempt_error,
        usage = s.usage, request_id = coalesce(s.request_id, c.request_id)
    FROM unnest(results) WITH ORDINALITY s
    WHERE c.generation_id = s.id AND c.number = attempts[s.ordinality];
    WITH ended AS (
        UPDATE generations g
        SET final_status = s.status, finished_at = clock_timestamp(), error = s.error,
            outputs = s.outputs, warnings = s.warnings
        FROM unnest(results) s WHERE g.id = s.id AND s.status IS NOT NULL
        RETURNING g.id)
    SELECT coalesce(array_agg(id), '{}') INTO finished FROM ended;
    RETURN finished;
END $$;

-- Ends the leases whose tokens still hold. Returns the places, from 0, of the settlements that
-- can never take effect. One that did so in a call whose answer was lost is not among them.
CREATE FUNCTION settle(settlements json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    batch settlement[] := ARRAY(
        SELECT s FROM json_populate_recordset(NULL::settlement, settlements) s);
    held record;
    s settlement;
    member text[];
    is_calm boolean;
    applied integer[] := '{}';
    attempts integer[] := '{}';
    results settlement[] := '{}';
    ended leases[] := '{}';
BEGIN
    -- By provider and model, which is the order that every worker locks circuits in.
    FOR held IN
        WITH gone AS (
            DELETE FROM leases l USING generate_subscripts(batch, 1) place
            WHERE l.id = batch[place].id AND l.token = batch[place].token
            RETURNING l, place)
        SELECT * FROM gone ORDER BY (l).provider, (l).model, place
    LOOP
        s := batch[held.place];
        IF member IS DISTINCT FROM ARRAY[(held.l).provider, (held.l).model] THEN
            member := ARRAY[(held.l).provider, (held.l).model];
            is_calm := NOT EXISTS (SELECT FROM circuits c WHERE provider = (held.l).provider
                                     AND model = (held.l).model AND has_memory(c));
        END IF;
        IF (held.l).is_last AND s.status IS NULL THEN
            s.status := 'failed';
            s.error := jsonb_build_object('code', 'failover_exhausted', 'message',
                                          'its stream broke off: ' || (s.attempt_error ->> 'message'));
        END IF;
        -- Nothing else follows from a plain success at a healthy provider.
        is_calm := is_calm AND s.outcome = 'succeeded' AND NOT (held.l).probe;
        IF NOT is_calm OR ((held.l).polled AND NOT s.remote_ended) THEN
            PERFORM end_lease(held.l, s);
        END IF;
        applied := applied || held.place;
        attempts := attempts || (held.l).attempts;
        results := results || s;
        ended := ended || held.l;
    END LOOP;
    PERFORM announce_finished(write_results(results, attempts));
    PERFORM enter_in_ledger(ended);
    IF cardinality(applied) = cardinality(batch) THEN
        RETURN '[]';
    END IF;
    RETURN to_json(ARRAY(
        SELECT place - 1 FROM generate_subscripts(batch, 1) place
        WHERE place <> ALL (applied) AND NOT EXISTS (
            SELECT FROM calls c
            WHERE c.generation_id = batch[place].id AND c.token = batch[place].token
              AND c.outcome = batch[place].outcome)));
END $$;

-- Extends leases, expired ones too: a lease is lost only when another takes it. Returns the
-- places, from 0, of those that are lost.
CREATE FUNCTION renew(ids uuid[], tokens uuid[]) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    -- A holder that renews here will finalize nowhere else, so a restart strands none of its objects.
    here bigint := this_database();
BEGIN
    -- A locked row is being ended. Waiting for it could deadlock with settle().
    UPDATE leases SET expires_at = clock_timestamp() + duration, granted_in = here
    WHERE id = ANY (ARRAY(
        SELECT l.id FROM unnest(ids, tokens) held (id, token)
        JOIN leases l ON l.id = held.id AND l.token = held.token
        FOR UPDATE OF l SKIP LOCKED));
    RETURN to_json(ARRAY(
        SELECT place - 1 FROM unnest(ids, tokens) WITH ORDINALITY held (id, token, place)
        WHERE NOT EXISTS (SELECT FROM leases l WHERE l.id = held.id AND l.token = held.token)));
END $$;

-- Gives expired leases a new token. After an outage their holders first get one lease period to
-- renew: counted from PostgreSQL's start, and from `back_since`, when the taker got back in touch.
CREATE FUNCTION take_expired(
    new_token uuid, period interval, held uuid[], last_call timestamptz, back_since timestamptz
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    expired leases[];
    taken json[];
BEGIN
    -- A long gap between calls also shows a stall that broke no connection.
    IF moment - last_call > greatest(period / 2, '1.2 s') THEN
        back_since := moment;
    END IF;
    -- A new worker may have just missed an outage. Half a period is enough for others to reconnect.
    back_since := coalesce(back_since, moment - period / 2);
    expired := ARRAY(
        SELECT l FROM leases l
        WHERE expires_at < moment AND id <> ALL (held)
          AND greatest(pg_postmaster_start_time(), back_since) + duration < moment
        LIMIT 1000 FOR UPDATE SKIP LOCKED);
    PERFORM abandon_uploads(expired[i]) FROM generate_subscripts(expired, 1) i;
    WITH changed AS (
        UPDATE leases l
        SET token = new_token, duration = period, expires_at = moment + period,
            crashes = crashes + (token IS NOT NULL)::integer
        WHERE id = ANY (ARRAY(SELECT id FROM unnest(expired)))
        RETURNING l)
    SELECT coalesce(array_agg(lease_json(l)), '{}') INTO taken FROM changed;
    RETURN json_build_object('leases', taken, 'at', moment, 'back_since', back_since);
END $$;
