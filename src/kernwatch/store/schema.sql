-- docs/store.md describes every table. Times of day are UTC.

CREATE TABLE meta (key TEXT NOT NULL, value TEXT NOT NULL);

CREATE TABLE commits (
    project TEXT NOT NULL, commit TEXT NOT NULL, date TIMESTAMP NOT NULL,
    order_source TEXT NOT NULL, position INTEGER NOT NULL
);

CREATE TABLE ancestry (project TEXT NOT NULL, commit TEXT NOT NULL, parent TEXT NOT NULL);

CREATE TABLE runs (
    run_key INTEGER NOT NULL, run TEXT NOT NULL, kind TEXT NOT NULL,
    project TEXT NOT NULL, branch TEXT NOT NULL, commit TEXT NOT NULL,
    device TEXT NOT NULL, target TEXT, method INTEGER NOT NULL,
    date TIMESTAMP NOT NULL, run_group TEXT, shards INTEGER NOT NULL,
    pull_request BIGINT, merge_base TEXT
);

CREATE TABLE parts (
    part TEXT NOT NULL, run_key INTEGER NOT NULL, shard INTEGER NOT NULL, host TEXT,
    started TIMESTAMP NOT NULL, finished TIMESTAMP, complete BOOLEAN NOT NULL,
    planned BIGINT NOT NULL, results INTEGER NOT NULL, checkpoints INTEGER NOT NULL,
    ok INTEGER NOT NULL, failed INTEGER NOT NULL, cards TEXT NOT NULL, origin TEXT
);

CREATE TABLE problems (
    problem TEXT NOT NULL, op TEXT NOT NULL, flops DOUBLE NOT NULL, bytes BIGINT NOT NULL,
    dtype TEXT NOT NULL, acc_dtype TEXT, out_dtype TEXT,
    batch INTEGER, m INTEGER, n INTEGER, k INTEGER, trans_a INTEGER, trans_b INTEGER,
    h_in INTEGER, w_in INTEGER, c INTEGER, kh INTEGER, kw INTEGER, f INTEGER,
    stride INTEGER, pad INTEGER, layout TEXT,
    heads_q INTEGER, heads_kv INTEGER, seq_q INTEGER, seq_kv INTEGER,
    head_dim_qk INTEGER, head_dim_v INTEGER, causal INTEGER
);

CREATE TABLE kernels (
    kernel_key INTEGER NOT NULL, problem TEXT NOT NULL, backend TEXT NOT NULL,
    variant TEXT NOT NULL
);

-- The big table: append-only, in order of arrival, and without a key, whose index would slow it.
CREATE TABLE results (
    run_key INTEGER NOT NULL, kernel_key INTEGER NOT NULL, tags TEXT[] NOT NULL,
    status TEXT NOT NULL, reason TEXT, note TEXT, log TEXT,
    clock TEXT, time_us DOUBLE, samples_us FLOAT[] NOT NULL, noise DOUBLE, settled BOOLEAN,
    suspect TEXT, check_error DOUBLE, events BIGINT, span_us DOUBLE,
    device_kernels TEXT[] NOT NULL, card TEXT,
    toolchain TEXT NOT NULL, driver TEXT, source_hash TEXT, flags_hash TEXT,
    code_hash TEXT, codegen TEXT, artifact TEXT
);

CREATE TABLE checkpoints (
    run_key INTEGER NOT NULL, card TEXT NOT NULL, phase TEXT NOT NULL, time TIMESTAMP NOT NULL,
    canaries_us TEXT NOT NULL, telemetry TEXT NOT NULL
);

CREATE TABLE peaks (
    run_key INTEGER NOT NULL, dtype TEXT NOT NULL, tflops DOUBLE NOT NULL,
    bandwidth_gbs DOUBLE NOT NULL
);

-- Worked out from the results, and kept so that ids last. `state` is open or recovered.
CREATE TABLE alerts (
    id TEXT NOT NULL, kind TEXT NOT NULL, state TEXT NOT NULL, confirmed BOOLEAN NOT NULL,
    cause TEXT NOT NULL, title TEXT NOT NULL, evidence TEXT[] NOT NULL,
    project TEXT NOT NULL, branch TEXT NOT NULL, device TEXT NOT NULL,
    base_commit TEXT NOT NULL, commit TEXT NOT NULL, base_run TEXT NOT NULL, run TEXT NOT NULL,
    date TEXT NOT NULL, changed TEXT[] NOT NULL, blames_commits BOOLEAN NOT NULL,
    drift BOOLEAN NOT NULL, ratio DOUBLE, time_lost_us DOUBLE NOT NULL,
    kernel_count INTEGER NOT NULL, recovered_count INTEGER NOT NULL, line TEXT NOT NULL,
    undoes TEXT, merged_into TEXT, split_from TEXT, explanation TEXT
);

CREATE TABLE alert_kernels (
    alert TEXT NOT NULL, problem TEXT NOT NULL, op TEXT NOT NULL, dtype TEXT NOT NULL,
    tags TEXT[] NOT NULL, device TEXT NOT NULL, clock TEXT, backend TEXT NOT NULL,
    variant TEXT NOT NULL, base_us DOUBLE, head_us DOUBLE, ratio DOUBLE, verdict TEXT NOT NULL,
    cause TEXT NOT NULL, noise DOUBLE, threshold DOUBLE, reason TEXT, on_cpu BOOLEAN NOT NULL,
    recovered BOOLEAN NOT NULL, explanation TEXT, worse_code TEXT, base_codegen TEXT
);

-- What the alerts of each line were worked out from.
CREATE TABLE alert_cover (line TEXT NOT NULL, rules TEXT NOT NULL, runs TEXT[] NOT NULL);

CREATE TABLE triage (
    alert TEXT NOT NULL, time TIMESTAMP NOT NULL, state TEXT NOT NULL, note TEXT NOT NULL,
    link TEXT NOT NULL
);

CREATE TABLE confirmations (
    alert TEXT NOT NULL, run TEXT NOT NULL, time TEXT NOT NULL, cause TEXT NOT NULL,
    evidence TEXT[] NOT NULL, last_run_key INTEGER NOT NULL
);

CREATE TABLE notifications (channel TEXT NOT NULL, alert TEXT NOT NULL, time TIMESTAMP NOT NULL);

CREATE TABLE hiding (
    run TEXT NOT NULL, time TIMESTAMP NOT NULL, hidden BOOLEAN NOT NULL, reason TEXT NOT NULL
);

CREATE VIEW hidden_runs AS
SELECT run, time AS hidden_at, reason AS hidden_reason FROM hiding
WHERE hidden AND rowid IN (SELECT max(rowid) FROM hiding GROUP BY run);

CREATE VIEW all_runs AS
SELECT
    runs.* EXCLUDE (run_group), commits.date AS commit_date, order_source, position,
    CASE WHEN complete_shards = shards THEN 'complete' ELSE 'partial' END AS state,
    totals.* EXCLUDE (run_key, complete_shards), hidden_at, hidden_reason
FROM runs
LEFT JOIN hidden_runs USING (run)
JOIN commits USING (project, commit)
JOIN (
    SELECT
        run_key, min(started) AS started, max(finished) AS finished,
        string_agg(DISTINCT host, ', ') AS host,
        sum(planned)::BIGINT AS planned, sum(results)::BIGINT AS kernels,
        sum(ok)::BIGINT AS ok, sum(failed)::BIGINT AS failed,
        count(*) FILTER (complete) AS complete_shards
    FROM parts GROUP BY run_key
) AS totals USING (run_key);

CREATE VIEW run_summary AS
SELECT * EXCLUDE (hidden_at, hidden_reason) FROM all_runs WHERE hidden_at IS NULL;

CREATE VIEW all_measurements AS
SELECT
    runs.* EXCLUDE (target, run_group, shards, merge_base), kernels.*,
    problems.* EXCLUDE (problem), results.* EXCLUDE (run_key, kernel_key),
    flops / time_us / 1e6 AS tflops
FROM results
JOIN runs USING (run_key)
JOIN kernels USING (kernel_key)
JOIN problems USING (problem);

CREATE VIEW measurements AS FROM all_measurements WHERE run NOT IN (SELECT run FROM hidden_runs);
