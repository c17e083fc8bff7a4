-- Times of day are UTC, and JSON is stored as text.

-- Facts about the store itself.
CREATE TABLE meta (
    key TEXT NOT NULL,  -- `kernwatch_format` is the format version
    value TEXT NOT NULL
);

-- Each measured commit, as the visible runs place it.
CREATE TABLE commits (
    project TEXT NOT NULL, commit TEXT NOT NULL, date TIMESTAMP NOT NULL,
    order_source TEXT NOT NULL,  -- Where the date is from: `git`, `date`, `wheel` or `measured`
    position INTEGER NOT NULL  -- The commit's place in its project's history
);

-- First parents from the visible runs' `--repo`, including those of unmeasured commits.
CREATE TABLE ancestry (
    project TEXT NOT NULL, commit TEXT NOT NULL,
    parent TEXT NOT NULL  -- The first parent's SHA
);

-- Every first parent that any run has given, for the lines in `stated_labels`.
CREATE TABLE git_parents (commit TEXT NOT NULL, parent TEXT NOT NULL);

-- Each commit that a run's `--repo` has described, measured or not.
CREATE TABLE git_commits (
    commit TEXT NOT NULL,
    subject TEXT NOT NULL, author TEXT NOT NULL,  -- Of a merge commit, the pull request's own
    pull_request INTEGER,  -- The number in its message
    depth INTEGER,  -- How many commits its line of first parents has; unknown in a shallow clone
    part TEXT  -- The run file that described it
);

-- Each run, with its labels as amended.
CREATE TABLE runs (
    run_key INTEGER NOT NULL,  -- The number by which other tables refer to a run
    run TEXT NOT NULL,  -- The run's id
    kind TEXT NOT NULL,  -- `measured`, `built` or `imported`
    project TEXT NOT NULL, branch TEXT NOT NULL, commit TEXT NOT NULL, device TEXT NOT NULL,
    target TEXT,  -- The architecture
    method INTEGER NOT NULL,  -- The version of the timing method; a new one starts new series
    date TIMESTAMP NOT NULL,  -- `--date`, else the start
    run_group TEXT,  -- Parts with the same group join into one run
    shards INTEGER NOT NULL,  -- How many parts make it complete
    pull_request BIGINT, merge_base TEXT,  -- A pull request's number, and the SHA it branches from
    selection TEXT,  -- JSON: the options that chose its kernels, if known
    attributes TEXT NOT NULL DEFAULT '{}',  -- JSON: whatever else describes it
    repository TEXT,  -- The web address of its checkout's remote
    amended_start TIMESTAMP  -- Its start, where that was as wrong as the date that was amended
);

-- Each shard or imported file of a run.
CREATE TABLE parts (
    part TEXT NOT NULL,  -- The id in its run file
    run_key INTEGER NOT NULL,
    shard INTEGER NOT NULL,  -- Its number, from 1
    host TEXT, started TIMESTAMP NOT NULL, finished TIMESTAMP,
    complete BOOLEAN NOT NULL,  -- Whether it ran to its end
    planned BIGINT NOT NULL,  -- How many results it was to have
    results INTEGER NOT NULL, checkpoints INTEGER NOT NULL,  -- How many of each it has
    ok INTEGER NOT NULL, failed INTEGER NOT NULL,  -- How many results have a time, and failed
    cards TEXT NOT NULL,  -- JSON: the cards that it ran on
    origin TEXT  -- Its command line, or the imported file's name
);

-- What each part's run file says of it. `amend` changes none of it.
CREATE TABLE stated_labels (
    part TEXT NOT NULL, run_key INTEGER NOT NULL,
    project TEXT NOT NULL, branch TEXT NOT NULL, commit TEXT NOT NULL, date TIMESTAMP NOT NULL,
    device TEXT NOT NULL, commit_date TIMESTAMP NOT NULL, order_source TEXT NOT NULL,
    ancestors TEXT[] NOT NULL,  -- The start of the commit's first parents; `git_parents` goes on
    ancestor_count INTEGER NOT NULL,  -- How many it gave
    base_line TEXT[] NOT NULL, base_count INTEGER NOT NULL  -- The same, from its merge base
);

-- Each problem, described so that reading it needs no op's code.
CREATE TABLE problems (
    problem TEXT NOT NULL,  -- The problem's id
    op TEXT NOT NULL,
    family TEXT NOT NULL,  -- The group of ops that its op belongs to
    params TEXT NOT NULL,  -- JSON: its sizes, layouts and types
    dtype TEXT,  -- The inputs' type, if it has one
    flops DOUBLE, bytes BIGINT,  -- The operations and memory traffic of one call, if known
    file TEXT  -- The path of the user's kernel file that it is from, as that was last given
);

-- Each problem on a backend and variant.
CREATE TABLE kernels (
    kernel_key INTEGER NOT NULL,  -- The number by which results refer to a kernel
    problem TEXT NOT NULL, backend TEXT NOT NULL, variant TEXT NOT NULL
);

-- Each kernel in each run, in order of arrival. It has no key, whose index would slow it.
CREATE TABLE results (
    run_key INTEGER NOT NULL, kernel_key INTEGER NOT NULL, tags TEXT[] NOT NULL DEFAULT [],
    status TEXT NOT NULL, reason TEXT,  -- The outcome, and why it is not `ok`
    note TEXT,  -- What else a valid time includes
    log TEXT,  -- The start and end of a failure's log
    clock TEXT,  -- What timed it
    time_us DOUBLE, samples_us FLOAT[] NOT NULL DEFAULT [],  -- The median, and its samples
    noise DOUBLE,  -- Half the median's 95% interval, as a share of it
    settled BOOLEAN,  -- Whether sampling reached its target for noise
    suspect TEXT,  -- Why the time is suspect, and left out of means
    check_error DOUBLE,  -- The largest error in the output, as a share of the tolerance
    events BIGINT,  -- The number of a call's device events
    span_us DOUBLE,  -- The time from the first event's start to the last one's end
    device_kernels TEXT[] NOT NULL DEFAULT [],  -- The events' names
    card TEXT,  -- The GPU's UUID, or a CPU's host
    toolchain TEXT NOT NULL DEFAULT '{}',  -- JSON: the versions of the compiler and runtime
    driver TEXT, source_hash TEXT, flags_hash TEXT,  -- With `toolchain`, the fingerprint
    code_hash TEXT,
    codegen TEXT,  -- JSON: the device code's statistics
    artifact TEXT,  -- The build's folder in the cache
    code_hash_kind TEXT,  -- `binary` or `library`; with neither, an equal hash proves nothing
    metrics MAP(TEXT, DOUBLE) NOT NULL DEFAULT MAP {},  -- Numbers besides the time, by name
    checked BOOLEAN,  -- False if it ran with no reference
    cached BOOLEAN  -- True if its build, and so its compile time, is from an earlier job
);

-- The definition of each name in the results' `metrics`.
CREATE TABLE metrics (
    metric TEXT NOT NULL, unit TEXT NOT NULL,  -- A metric's name and unit
    lower_is_better BOOLEAN NOT NULL,  -- Whether a rise is a regression
    exact BOOLEAN NOT NULL  -- Whether it has no noise, as a binary's size has none
);

-- Each card at the start, middle and end of a run.
CREATE TABLE checkpoints (
    run_key INTEGER NOT NULL, card TEXT NOT NULL,
    phase TEXT NOT NULL,  -- `start`, `middle` or `end`
    time TIMESTAMP NOT NULL,
    canaries_us TEXT NOT NULL,  -- JSON: the canaries' times
    telemetry TEXT NOT NULL  -- JSON: clocks, temperature, power cap and other processes
);

-- The peaks that a run measured on a device with no data sheet.
CREATE TABLE peaks (
    run_key INTEGER NOT NULL, dtype TEXT NOT NULL, tflops DOUBLE NOT NULL,
    bandwidth_gbs DOUBLE NOT NULL  -- Memory bandwidth in GB/s
);

-- All that is not a result. Append-only, and mirrored to `events.jsonl` in the logbook.
CREATE TABLE events (
    id TEXT NOT NULL,  -- A hash of its time, kind, subject and body
    time TIMESTAMP NOT NULL,
    author TEXT,  -- Who caused it, if known
    kind TEXT NOT NULL,  -- `triage`, `assignment`, `bisection`, `confirmation`, `notification`, `anchor`, `hiding`, `amend`, `pin`, `workload`, or others
    subject TEXT NOT NULL,  -- The alert, run, problem or workload that it is about
    body TEXT NOT NULL  -- JSON: the rest, which depends on the kind
);

-- Checksums that kernwatch records as it writes, by which `check` finds any other change.
CREATE TABLE checksums (
    kind TEXT NOT NULL,  -- `run` or `table`
    subject TEXT NOT NULL,  -- The run's id, or the table's name
    checksum HUGEINT NOT NULL,  -- The sum of its rows' hashes
    duckdb TEXT NOT NULL  -- The version of DuckDB that made it, in which alone it counts
);

-- Each decision about an alert, the oldest first. The newest applies. One that is dated over a day
-- ahead counts as the oldest.
CREATE VIEW triage AS
SELECT
    subject AS alert, time, body ->> 'state' AS state, body ->> 'note' AS note,
    body ->> 'link' AS link, coalesce(body ->> 'by', '') AS "by"
FROM events WHERE kind = 'triage' ORDER BY epoch(time) <= epoch(now()) + 86400, time, rowid;

-- Each finding of `confirm`, in order of arrival. The newest applies, and triage overrides it.
CREATE VIEW confirmations AS
SELECT
    subject AS alert, body ->> 'run' AS run,
    replace(strftime(time, '%Y-%m-%dT%H:%M:%S.%fZ'), '.000000', '') AS time,
    body ->> 'cause' AS cause, json_extract_string(body, '$.evidence[*]') AS evidence,
    coalesce(
        (SELECT min(run_key) FROM parts WHERE part = (body ->> 'last_part')),
        TRY_CAST(body ->> 'last_run_key' AS INTEGER)
    ) AS last_run_key
FROM events WHERE kind = 'confirmation' ORDER BY rowid;

-- The alerts that `notify` has sent. A channel is a hash, never the webhook itself.
CREATE VIEW notifications AS
SELECT body ->> 'channel' AS channel, subject AS alert, time
FROM events WHERE kind = 'notification';

-- The events about runs. Another store may know a run by the id of another of its shards.
CREATE VIEW run_events AS
SELECT coalesce(run, subject) AS run, id, time, events.kind, body FROM events
LEFT JOIN (SELECT part, run FROM parts JOIN runs USING (run_key) WHERE shards > 1) ON part = subject
WHERE events.kind IN ('hiding', 'amend');

-- Each `hide` and `unhide`. A run's newest applies.
CREATE VIEW hiding AS
SELECT run, time, (body ->> 'hidden') = 'true' AS hidden, body ->> 'reason' AS reason
FROM run_events WHERE kind = 'hiding';

-- Each `amend`, with the new labels and the old as JSON. For each label, a run's newest applies.
CREATE VIEW amendments AS
SELECT run, id, time, body ->> 'labels' AS labels, body ->> 'was' AS was
FROM run_events WHERE kind = 'amend';

-- Each hidden run. Of two marks with one time, `unhide` applies.
CREATE VIEW hidden_runs AS
SELECT run, max(time) AS hidden_at, arg_max(reason, time) AS hidden_reason FROM hiding GROUP BY run
HAVING max(time) > coalesce(max(time) FILTER (NOT hidden), '-infinity');

-- As `run_summary`, including hidden runs.
CREATE VIEW all_runs AS
SELECT
    run_key, run, kind, project, branch, commit, device, target, method, runs.date, shards,
    pull_request, merge_base, commits.date AS commit_date, order_source, position,
    CASE WHEN complete_shards = shards THEN 'complete' ELSE 'partial' END AS state,
    coalesce(amended_start, started) AS started,
    CASE WHEN amended_start IS NULL THEN finished
        WHEN finished > started + INTERVAL 2 DAY THEN amended_start
        ELSE amended_start + (finished - started) END AS finished,
    host, planned, kernels, ok, failed, hidden_at, hidden_reason,
    selection, attributes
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

-- Each run.
CREATE VIEW run_summary AS
SELECT * EXCLUDE (hidden_at, hidden_reason) FROM all_runs WHERE hidden_at IS NULL;

-- Each problem, with the usual parameters as columns. A size that is no whole number is NULL.
CREATE VIEW problem_columns AS
SELECT
    problem, op, family, params, dtype, flops, bytes, acc_dtype, out_dtype, layout,
    TRY_CAST(regexp_extract(COLUMNS(
        * EXCLUDE (problem, op, family, params, dtype, flops, bytes, acc_dtype, out_dtype, layout)
    ), '^-?\d+$') AS INTEGER)
FROM (
    SELECT *, unnest(from_json(params, '{
        "acc_dtype": "TEXT", "out_dtype": "TEXT", "layout": "TEXT", "batch": "TEXT", "m": "TEXT",
        "n": "TEXT", "k": "TEXT", "trans_a": "TEXT", "trans_b": "TEXT", "h_in": "TEXT",
        "w_in": "TEXT", "c": "TEXT", "kh": "TEXT", "kw": "TEXT", "f": "TEXT", "stride": "TEXT",
        "pad": "TEXT", "heads_q": "TEXT", "heads_kv": "TEXT", "seq_q": "TEXT", "seq_kv": "TEXT",
        "head_dim_qk": "TEXT", "head_dim_v": "TEXT", "causal": "TEXT"
    }'))
    FROM (SELECT * EXCLUDE (file) FROM problems)
);

-- As `measurements`, including hidden runs.
CREATE VIEW all_measurements AS
SELECT
    run_key, run, kind, project, branch, commit, device, method, date, pull_request,
    kernel_key, problem, backend, variant, op, flops, bytes, dtype, acc_dtype, out_dtype,
    batch, m, n, k, trans_a, trans_b, h_in, w_in, c, kh, kw, f, stride, pad, layout,
    heads_q, heads_kv, seq_q, seq_kv, head_dim_qk, head_dim_v, causal,
    tags, status, reason, note, log, clock, time_us, samples_us, noise, settled, suspect,
    check_error, events, span_us, device_kernels, card, toolchain, driver, source_hash, flags_hash,
    code_hash, codegen, artifact, flops / time_us / 1e6 AS tflops,
    family, params, metrics, code_hash_kind, checked, cached
FROM results
JOIN runs USING (run_key)
JOIN kernels USING (kernel_key)
JOIN problem_columns USING (problem);

-- Each kernel in each run.
CREATE VIEW measurements AS FROM all_measurements WHERE run NOT IN (SELECT run FROM hidden_runs);

-- Each number in the results' `metrics`.
CREATE VIEW metric_values AS
SELECT run_key, kernel_key, unnest(map_keys(metrics)) AS metric, unnest(map_values(metrics)) AS value
FROM results;

-- Each metric of each kernel in each run. A time that is not suspect is the metric `time_us`.
CREATE VIEW metric_measurements AS
SELECT
    run_key, run, kind, project, branch, commit, device, method, date, pull_request,
    kernel_key, problem, backend, variant, metric, value,
    if(metric = 'time_us', 'µs', unit) AS unit,
    metric = 'time_us' OR lower_is_better AS lower_is_better,
    metric <> 'time_us' AND exact AS exact
FROM (
    SELECT run_key, kernel_key, unnest(map_keys(own)) AS metric, unnest(map_values(own)) AS value
    FROM (
        SELECT run_key, kernel_key, CASE WHEN status = 'ok' AND suspect IS NULL
            THEN map_concat(metrics, MAP {'time_us': time_us}) ELSE metrics END AS own
        FROM results
    )
)
LEFT JOIN metrics USING (metric)
JOIN runs USING (run_key)
JOIN kernels USING (kernel_key)
WHERE run NOT IN (SELECT run FROM hidden_runs);
