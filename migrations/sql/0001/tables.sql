-- The tables. orchestrator/db/tables declares and explains them; a test keeps both equal.

CREATE TABLE installation (
    id boolean PRIMARY KEY DEFAULT true CONSTRAINT installation_one_row CHECK (id),
    storage_url text NOT NULL,
    stamp text NOT NULL,
    copied_at timestamptz
);

CREATE TABLE providers (
    name text COLLATE "C" PRIMARY KEY,
    config jsonb NOT NULL,
    revision integer NOT NULL,
    disabled boolean NOT NULL DEFAULT false
);

CREATE TABLE snapshots (
    id serial PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    spec jsonb NOT NULL
);

CREATE TABLE routes (
    name text COLLATE "C" PRIMARY KEY,
    snapshot_id integer NOT NULL REFERENCES snapshots,
    swept_to timestamptz
);

CREATE TABLE owner_limits (
    owner text COLLATE "C" NOT NULL,
    from_file boolean NOT NULL,
    max_running numeric,
    max_queued numeric,
    daily_budget numeric,
    PRIMARY KEY (owner, from_file)
);
CREATE INDEX owner_limits_budgeted ON owner_limits (daily_budget) WHERE daily_budget < 'Infinity';

CREATE TABLE generations (
    id uuid PRIMARY KEY,
    snapshot_id integer NOT NULL,
    route text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    key text COLLATE "C",
    fingerprint bytea,
    priority text NOT NULL,
    prompt text NOT NULL,
    params jsonb NOT NULL,
    inputs jsonb NOT NULL,
    mask jsonb,
    metadata jsonb NOT NULL,
    created_at timestamptz NOT NULL,
    start_at timestamptz,
    traceparent text,
    final_status text CONSTRAINT generations_final_status
        CHECK (final_status IN ('succeeded', 'failed', 'cancelled')),
    finished_at timestamptz,
    error jsonb,
    warnings jsonb,
    outputs jsonb
) WITH (fillfactor = 85);
CREATE UNIQUE INDEX generations_by_key ON generations (owner, key) WHERE key IS NOT NULL;
CREATE INDEX generations_by_status ON generations (final_status, id) WHERE final_status IS NOT NULL;
CREATE INDEX generations_by_owner ON generations (owner, final_status, id)
    WHERE finished_at IS NOT NULL;
CREATE INDEX generations_by_end ON generations (route, finished_at) INCLUDE (final_status)
    WHERE finished_at IS NOT NULL;

CREATE TABLE calls (
    generation_id uuid NOT NULL,
    number integer NOT NULL,
    token uuid NOT NULL,
    worker text NOT NULL,
    provider text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    reason text NOT NULL,
    started_at timestamptz NOT NULL,
    outcome text NOT NULL DEFAULT 'running',
    counted boolean NOT NULL DEFAULT true,
    repeats integer NOT NULL DEFAULT 1,
    billed text NOT NULL DEFAULT 'maybe',
    cost numeric,
    cost_status text NOT NULL,
    outputs integer NOT NULL DEFAULT 0,
    input_tokens bigint,
    output_tokens bigint,
    latency_ms bigint,
    error jsonb,
    usage jsonb,
    request_id text,
    remote_jobs jsonb,
    PRIMARY KEY (generation_id, number)
) WITH (fillfactor = 85);

CREATE TABLE queue (
    id uuid PRIMARY KEY,
    lane text COLLATE "C" NOT NULL,
    priority smallint NOT NULL,
    owner text COLLATE "C" NOT NULL,
    ready_at timestamptz NOT NULL,
    attempts integer NOT NULL,
    spent integer NOT NULL,
    deadline timestamptz NOT NULL,
    quotes numeric[] NOT NULL,
    expires_at timestamptz NOT NULL,
    parked_until timestamptz
);
CREATE INDEX queue_ready ON queue (lane, priority, owner, ready_at, id) WHERE parked_until IS NULL;
CREATE INDEX queue_parked ON queue (parked_until) WHERE parked_until IS NOT NULL;
CREATE INDEX queue_expiry ON queue (lane, expires_at);
CREATE INDEX queue_by_owner ON queue (owner, id) WHERE owner IS NOT NULL;
CREATE INDEX queue_tried ON queue (lane, ready_at) WHERE attempts > 0;

CREATE TABLE lines (
    lane text COLLATE "C" NOT NULL,
    priority smallint NOT NULL,
    owner text COLLATE "C" NOT NULL,
    offered_as text COLLATE "C",
    why text,
    until timestamptz
);
CREATE INDEX lines_open ON lines (offered_as, priority, owner) WHERE offered_as IS NOT NULL;
CREATE INDEX lines_aside ON lines (owner) WHERE why IS NOT NULL;
CREATE INDEX lines_due ON lines (until) WHERE until IS NOT NULL;

CREATE TABLE depths (
    snapshot_id integer NOT NULL,
    jobs bigint NOT NULL
);
CREATE INDEX depths_by_snapshot ON depths (snapshot_id);

CREATE TABLE leases (
    id uuid PRIMARY KEY,
    lane text COLLATE "C" NOT NULL,
    priority smallint NOT NULL,
    owner text COLLATE "C" NOT NULL,
    ready_at timestamptz NOT NULL,
    attempts integer NOT NULL,
    spent integer NOT NULL,
    deadline timestamptz NOT NULL,
    quotes numeric[] NOT NULL,
    token uuid,
    member integer NOT NULL,
    provider text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    key_id text COLLATE "C" NOT NULL,
    probe boolean NOT NULL,
    reserved numeric,
    granted_in bigint NOT NULL,
    started_at timestamptz NOT NULL,
    duration interval NOT NULL,
    expires_at timestamptz NOT NULL,
    polled boolean NOT NULL DEFAULT false,
    crashes integer NOT NULL DEFAULT 0,
    useless_key text COLLATE "C",
    is_last boolean NOT NULL DEFAULT false,
    peer text COLLATE "C",
    peer_connection bigint
) WITH (fillfactor = 70);
CREATE INDEX leases_by_owner ON leases (owner);
CREATE INDEX leases_by_provider ON leases (provider);
CREATE INDEX leases_unheld ON leases (started_at) WHERE token IS NULL;

CREATE TABLE unwanted (
    provider text COLLATE "C" NOT NULL,
    remote_id text COLLATE "C" NOT NULL,
    remote_job jsonb NOT NULL,
    key_id text COLLATE "C" NOT NULL,
    since timestamptz NOT NULL,
    due_at timestamptz NOT NULL,
    PRIMARY KEY (provider, remote_id)
);
CREATE INDEX unwanted_due ON unwanted (due_at);

CREATE TABLE hangups (
    generation_id uuid PRIMARY KEY,
    provider text COLLATE "C" NOT NULL,
    expires_at timestamptz NOT NULL
);
CREATE INDEX hangups_by_provider ON hangups (provider, expires_at);

CREATE TABLE ledger (
    owner text COLLATE "C" NOT NULL,
    day date NOT NULL,
    provider text COLLATE "C" NOT NULL,
    attempts bigint NOT NULL,
    outputs bigint NOT NULL,
    input_tokens numeric NOT NULL,
    output_tokens numeric NOT NULL,
    known numeric NOT NULL,
    estimated numeric NOT NULL,
    possibly_billed numeric NOT NULL,
    unpriced bigint NOT NULL,
    PRIMARY KEY (owner, day, provider)
) WITH (fillfactor = 85);
CREATE INDEX ledger_by_day ON ledger (day) WHERE owner <> '';

CREATE TABLE uploads (
    generation_id uuid PRIMARY KEY,
    owner text COLLATE "C" NOT NULL,
    begun_in bigint NOT NULL,
    due_at timestamptz NOT NULL
);
CREATE INDEX uploads_due ON uploads (due_at);

CREATE TABLE litter (
    generation_id uuid NOT NULL,
    part text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    may_grow boolean NOT NULL,
    since timestamptz NOT NULL,
    due_at timestamptz NOT NULL,
    PRIMARY KEY (generation_id, part)
);
CREATE INDEX litter_due ON litter (due_at);

CREATE UNLOGGED TABLE watchers (
    generation_id uuid NOT NULL,
    channel text COLLATE "C" NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (generation_id, channel)
);

CREATE UNLOGGED TABLE waiters (
    generation_id uuid NOT NULL,
    channel text COLLATE "C" NOT NULL,
    since timestamptz NOT NULL,
    PRIMARY KEY (generation_id, channel)
);

CREATE TABLE turns (
    lane text COLLATE "C" NOT NULL,
    priority smallint NOT NULL,
    overflow boolean NOT NULL,
    owner text COLLATE "C" NOT NULL,
    round_began timestamptz NOT NULL,
    PRIMARY KEY (lane, priority, overflow)
);

CREATE TABLE call_counts (
    provider text COLLATE "C" NOT NULL,
    second timestamptz NOT NULL,
    calls integer NOT NULL,
    PRIMARY KEY (provider, second)
);

CREATE TABLE circuits (
    provider text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    key_id text COLLATE "C" NOT NULL,
    changed_at timestamptz NOT NULL DEFAULT '-infinity',
    probe_at timestamptz,
    cooldown interval,
    recent uuid[] NOT NULL DEFAULT '{}',
    paused_at timestamptz,
    paused_until timestamptz,
    error jsonb,
    PRIMARY KEY (provider, model, key_id)
);

CREATE TABLE workers (
    name text COLLATE "C" PRIMARY KEY,
    routes text[],
    keys jsonb NOT NULL,
    loading jsonb NOT NULL,
    problems jsonb NOT NULL,
    processes jsonb NOT NULL,
    peers jsonb NOT NULL,
    concurrency integer NOT NULL,
    running integer NOT NULL,
    stopped boolean NOT NULL,
    seen_at timestamptz NOT NULL
);

CREATE TABLE api_keys (
    id text COLLATE "C" PRIMARY KEY,
    digest bytea NOT NULL UNIQUE,
    role text NOT NULL,
    owner text COLLATE "C",
    provider text COLLATE "C",
    name text,
    created_at timestamptz NOT NULL,
    revoked_at timestamptz
);

CREATE TABLE logins (
    digest bytea PRIMARY KEY,
    key_id text COLLATE "C" NOT NULL REFERENCES api_keys,
    expires_at timestamptz NOT NULL
);

CREATE TABLE unanswered (
    owner text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    digest bytea,
    retries integer NOT NULL,
    holder uuid NOT NULL,
    since timestamptz NOT NULL,
    left_at timestamptz,
    PRIMARY KEY (owner, key)
);
CREATE INDEX unanswered_by_digest ON unanswered (digest, since) WHERE digest IS NOT NULL;

CREATE TABLE minutes (
    route text COLLATE "C" NOT NULL,
    minute timestamptz NOT NULL,
    queued bigint,
    running bigint,
    succeeded bigint NOT NULL DEFAULT 0,
    failed bigint NOT NULL DEFAULT 0,
    cancelled bigint NOT NULL DEFAULT 0,
    latencies jsonb NOT NULL DEFAULT '{}',
    PRIMARY KEY (route, minute)
);

CREATE TABLE webhooks (
    name text COLLATE "C" PRIMARY KEY,
    config jsonb NOT NULL,
    failures integer NOT NULL DEFAULT 0,
    probes integer NOT NULL DEFAULT 0,
    probe_at timestamptz,
    error text,
    failed_at timestamptz,
    seen_at timestamptz NOT NULL DEFAULT '-infinity'
);

CREATE TABLE deliveries (
    generation_id uuid NOT NULL,
    webhook text COLLATE "C" NOT NULL,
    since timestamptz NOT NULL,
    due_at timestamptz,
    tries integer NOT NULL DEFAULT 0,
    token uuid,
    held_until timestamptz,
    given_up_at timestamptz,
    PRIMARY KEY (generation_id, webhook)
);
CREATE INDEX deliveries_due ON deliveries (webhook, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX deliveries_by_age ON deliveries (webhook, since) WHERE given_up_at IS NULL;
CREATE INDEX deliveries_given_up ON deliveries (given_up_at) WHERE given_up_at IS NOT NULL;

-- Every job passes through these, so they are vacuumed early and at full speed. Truncation would
-- take a lock that stalls claims.
DO $$
DECLARE
    name text;
BEGIN
    FOREACH name IN ARRAY ARRAY['queue', 'leases', 'lines', 'depths', 'deliveries'] LOOP
        EXECUTE 'ALTER TABLE ' || name || ' SET (vacuum_truncate = off, vacuum_index_cleanup = on,'
            ' autovacuum_vacuum_cost_delay = 0, autovacuum_vacuum_scale_factor = 0,'
            ' autovacuum_vacuum_threshold = 2000)';
    END LOOP;
END $$;
