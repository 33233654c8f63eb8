-- Without CASCADE, so that a user's own view or foreign key stops the downgrade and is not lost.

DROP VIEW jobs, attempts, queue_depth, breakers;

DROP FUNCTION
    new_id, priority_rank, json_problem, request_problem, param_problem, member_problem,
    plan_request, fingerprint, match_key, refusal, check_requests, insert_requests, submit, enqueue,
    open_circuit, close_circuit, forget_replaced_keys, count_result, pause_circuit, record_result,
    add_circuits,
    provider_room, owner_cap, breaker_admits, draw, next_jobs, this_job, start_attempts,
    ready_lanes, lease_json, claim, book_call, requests_of, small_work, load_work,
    disown, disown_attempt, save_submissions, hand_back, resume_polled,
    take_unwanted, watch, await_job, tell_watchers, publish,
    announce_finished, fold_repeat, end_lease, settle, renew, take_expired, fail_queued, cancel,
    current_config, apply_config, describe;

DROP TYPE request, choice, submission, settlement;

DROP TABLE
    installation, providers, routes, snapshots, owner_limits, generations, calls, queue, leases,
    unwanted, watchers, waiters, turns, call_counts, circuits, workers;
