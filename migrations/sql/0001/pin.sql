-- The functions that are called from outside fix their search path and their plans; the others
-- inherit both. `queue` and `leases` change size far faster than statistics follow, and a plan
-- made for an empty table is ruinous for a full one.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'submit', 'enqueue', 'claim', 'ready_lanes', 'provider_room', 'owner_cap', 'settle', 'renew',
        'take_expired', 'fail_queued', 'cancel', 'apply_config', 'describe', 'forget_replaced_keys',
        'book_call', 'save_submissions', 'hand_back', 'take_unwanted', 'watch', 'publish', 'load_work',
        'await_job'
    ] LOOP
        EXECUTE 'ALTER FUNCTION ' || name || ' SET search_path = orchestrator, pg_temp'
            ' SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off'
            ' SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off'
            ' SET enable_sort = off';
    END LOOP;
END $$;
