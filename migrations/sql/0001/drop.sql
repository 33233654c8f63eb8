-- Without CASCADE, so that a user's own view or foreign key stops the downgrade and is not lost.

DROP VIEW jobs, attempts, usage, overrides, queue_depth, breakers;

DROP TRIGGER arrivals ON queue;
DROP TRIGGER departures ON queue;

DROP FUNCTION
    utc_day, limits_of, any_owner_limit, any_budget, owner_room, owner_purse, provider_purse, fits,
    spendable, affordable, affordable_lane, has_member, dollars, why_unaffordable,
    largest, price_terms, tariff_for, quotes_for, price_problem, enter_in_ledger,
    priority_rank, json_problem, request_problem, history_problem, param_problem, member_problem,
    plan_request,
    new_id, first_id_at, fingerprint, match_key, refusal, check_requests, start_of, insert_requests,
    enqueue_many, enqueue,
    queue_refusals, budget_refusals, mark_new, limit_refusals, estimate,
    open_circuit, close_circuit, forget_replaced_keys, count_result, pause_circuit, record_result,
    has_memory, add_circuits, reset_circuits,
    provider_room, book_call, breaker_admits, free_seats, draw,
    spec_of, note_arrivals, note_departures, fold_depths, queued_on, queued_lanes, open_lanes,
    has_open_line, any_open_line, head_of, first_in_line, set_aside, look_again, divert,
    divert_owners, wake_due, next_turns, tidy_lines, forget_empty_lanes,
    requests_of, small_work, load_work,
    lock_jobs, lock_this_job, within_budgets, start_attempts, deal, openings, lease_json, claim,
    disown, disown_attempt, save_submissions, hand_back, resume_polled, take_unwanted,
    lease_for_peer, assign_to_peers, take_over_peer,
    watch, tell_watchers, publish,
    await_job, announce_finished, fold_repeat, end_lease, write_results, settle, renew, take_expired,
    why_overdue, fail_queued, stop_attempt, stop_jobs, cancel, cancel_unlocked, stop_overdue,
    this_database, add_litter, abandon_uploads, upload_lock, keep_upload, begin_uploads,
    judge_upload, erase_jobs, erase_owner, erase_expired, take_litter, litter_swept,
    erase_account, new_stamp, is_restored, first_own_job, become, become_original, become_copy,
    jobs_ahead, holdup, place_of, place_in_line, lanes_left,
    add_deliveries, awaits_delivery, out_of_tries_before, is_served, jittered_back_off,
    webhook_mended, record_delivery, record_deliveries, choose_probe, exchange_deliveries,
    retry_deliveries, drop_deliveries, apply_webhooks, tidy_deliveries,
    current_config, look_again_at_all, apply_warnings, apply_config, set_limits, describe_limits,
    lane_depths, describe,
    await_answer, answered, give_up_on, make_last_attempt,
    count_minutes;

DROP TYPE purse, tariff, request, choice, seats, turn, opening, submission, settlement, delivery_result;

DROP TABLE
    installation, providers, snapshots, routes, owner_limits, generations, calls, queue, lines,
    depths, leases, unwanted, hangups, ledger, uploads, litter, watchers, waiters, turns,
    call_counts, circuits, workers, api_keys, logins, unanswered, minutes, webhooks, deliveries;
