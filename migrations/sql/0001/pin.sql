-- The functions that are called from outside fix their search path and their plans; the others
-- inherit both. `queue` and `leases` change size far faster than statistics follow, and a plan
-- made for an empty table is ruinous for a full one.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY[
        'enqueue_many', 'enqueue', 'estimate', 'begin_uploads', 'describe', 'await_job', 'watch',
        'place_of', 'place_in_line', 'cancel', 'cancel_unlocked', 'erase_jobs', 'erase_owner',
        'claim', 'load_work', 'book_call', 'save_submissions', 'publish', 'renew', 'hand_back', 'settle',
        'take_expired', 'take_unwanted', 'fail_queued', 'stop_overdue', 'erase_expired', 'take_litter',
        'litter_swept', 'fold_depths', 'forget_empty_lanes', 'forget_replaced_keys', 'queued_lanes',
        'lanes_left', 'lane_depths', 'provider_room', 'provider_purse', 'apply_config', 'set_limits',
        'describe_limits', 'reset_circuits', 'await_answer', 'answered', 'give_up_on', 'count_minutes',
        'exchange_deliveries', 'retry_deliveries', 'tidy_deliveries', 'assign_to_peers', 'take_over_peer',
        'erase_account', 'is_restored', 'first_own_job', 'become_original', 'become_copy',
        'make_last_attempt'
    ] LOOP
        EXECUTE 'ALTER FUNCTION ' || name || ' SET search_path = orchestrator, pg_temp'
            ' SET plan_cache_mode = force_generic_plan SET jit = off SET enable_seqscan = off'
            ' SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off'
            ' SET enable_sort = off';
    END LOOP;
END $$;
