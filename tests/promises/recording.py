"""What kernwatch answers for fixed inputs, as kept in tests/fixtures/recorded/.

    python tests/promises/recording.py facts [SUBJECT...]   # Prints the facts that differ.
    python tests/promises/recording.py prose [SUBJECT...]   # Prints the wording that differs.
    python tests/promises/recording.py write SUBJECT...     # Records again, after a wanted change.

It asks only through the command and the documented views, so `PYTHONPATH=OTHER/src` points it at
any checkout.
"""

import argparse
import gzip
import hashlib
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import chdir
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import duckdb

CHECKOUT = Path(__file__).resolve().parents[2]
RECORDED = CHECKOUT / "tests/fixtures/recorded"
# Its settings make no collector overdue, so its alerts do not depend on the day.
HISTORY = CHECKOUT / "tests/fixtures/format1/history"
# Those that the first release had.
SAMPLE_FILES = sorted(CHECKOUT.glob("data/sample/[gh]*.jsonl.gz"))
SUITES = [
    "iree-kernel-benchmark",
    "iree-kernel-benchmark-tk",
    "iree-kernel-benchmark-2025",
    "rocm-gemm-benchmark",
    "triton-flash-attention",
    "wave-perf",
    "dispatch-profiler",
    "extras",
    "quick",
]
PROBLEM_COLUMNS = """problem, op, flops, bytes, dtype, acc_dtype, out_dtype, batch, m, n, k,
    trans_a, trans_b, h_in, w_in, c, kh, kw, f, stride, pad, layout,
    heads_q, heads_kv, seq_q, seq_kv, head_dim_qk, head_dim_v, causal"""

GEMM = "gemm-128x128x256-nt-f16-f32-f16"
CONV = "conv-1x18x18x32-3x3x32-s1p0-nhwc-f16-f32"
ATTENTION = "attention-b1-h2x2-s128x128-d64x64-f16"
OTHER_FORMS = [
    "gemm-b2-64x64x64-tn-bf16-f32-f32",
    "gemm-64x64x128-nt-f8E4M3FNUZ-f32-f16",
    "conv-1x16x16x16-3x3x16-s2p1-nchw-i8-i32",
    "attention-b1-h4x2-s64x128-d64x64-causal-f16",
]
# For each subject: the target, backend, problems and variants of each `build`. None is for a CPU,
# whose cache key and code depend on the machine that builds.
BUILDS = {
    "builds-iree": [
        ("gfx942", "iree", [GEMM, CONV, ATTENTION, *OTHER_FORMS], "default"),
        ("gfx942", "iree", [GEMM], "dynamic=m,tile=64x64x32"),
        ("sm_90", "iree", [GEMM], "default"),
    ],
    "builds-triton": [("gfx942", "triton", [GEMM, ATTENTION], "default")],
    "builds-wave": [("gfx942", "wave", [GEMM, CONV, ATTENTION], "default")],
}


def in_process_of_its_own(*arguments, status=0):
    """Like the fixture `cli`, for where there is no test."""
    command = [sys.executable, "-m", "kernwatch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert status in (None, done.returncode), done.stderr
    return SimpleNamespace(status=done.returncode, out=done.stdout, err=done.stderr)


def import_sample(folder):
    store = folder / "sample.duckdb"
    in_process_of_its_own("import", *SAMPLE_FILES, "--db", store)
    return store


def select(store, query):
    with duckdb.connect(store, read_only=True) as connection:
        cursor = connection.execute(query)
        names = [column[0] for column in cursor.description]
        return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def digest(values):
    rounded = [f"{value:.9g}" if isinstance(value, float) else value for value in values]
    return hashlib.sha256(json.dumps(rounded, default=str).encode()).hexdigest()[:16]


def ask(cli, store, *arguments):
    return json.loads(cli(*arguments, "--db", store, "--format", "json").out)


def all_alerts(cli, store):
    """JSON does not say whether an alert blames its commits, but only then is `bisect` offered."""
    found = ask(cli, store, "alerts", "--all")
    for alert in found:
        if alert["state"] != "recovered":
            shown = cli("alerts", alert["id"], "--db", store)
            alert["offers_bisect"] = "kernwatch bisect" in shown.out + shown.err
    return found


def gate(cli, store, *arguments):
    flags = ["--db", store, "--fail-on-regression", "--format", "json"]
    done = cli("compare", *arguments, *flags, status=None)
    found = json.loads(done.out)
    # The recorded links are from before they were pinned.
    for own in (found, *found.get("standings", ())):
        own["url"] = own["url"] and own["url"].partition("&as_of=")[0]
    return {"exit_status": done.status, **found}


def views(cli, sample):
    """Each column's place and type, and a hash of what it holds for the sample."""
    found = {}
    for view, order in ("measurements", "run, problem, backend, variant"), ("run_summary", "run"):
        rows = select(sample, f"FROM {view} ORDER BY {order}")
        for place, column in enumerate(select(sample, f"DESCRIBE {view}")):
            name = column["column_name"]
            entry = found[f"{view}.{name}"] = {"place": place, "type": column["column_type"]}
            # Keys depend on the order of arrival.
            if name not in ("run_key", "kernel_key"):
                entry["content"] = digest(row[name] for row in rows)
    return found


def problems(cli, sample):
    def listed(suites):
        return json.loads(cli("problems", "--suite", suites, "--format", "json").out)

    rows = listed(",".join(SUITES))
    # Made-up times, to get each problem into the view.
    Path("all.csv").write_text("problem,time_us\n" + "".join(f"{r['problem']},1\n" for r in rows))
    labels = ["--backend", "made-up", "--device", "made-up", "--commit", "1" * 40]
    cli("import", "all.csv", *labels, "--date", "2025-01-01", "--db", "problems.duckdb")
    return {
        "listed": rows,
        "in the view": select("problems.duckdb", f"SELECT {PROBLEM_COLUMNS} FROM measurements"),
        "suites": {name: digest(r["problem"] for r in listed(name)) for name in SUITES},
    }


def sample_alerts(cli, sample):
    return {"alerts": all_alerts(cli, sample)}


def sample_comparisons(cli, sample):
    runs, found = ask(cli, sample, "runs"), {}
    for device in ("H100-SXM", "gfx942"):
        commits = list(dict.fromkeys(run["commit"] for run in runs if run["device"] == device))
        for base, head in (*pairwise(commits), (commits[0], commits[-1])):
            name = f"{base[:8]} to {head[:8]} on {device}"
            found[name] = gate(cli, sample, base, head, "--device", device)
    return found


def history(cli, sample):
    """The store that a release wrote, and the alerts that its runs alone give."""
    shutil.unpack_archive(HISTORY / "store.zip")
    store, fresh = "store.duckdb", "fresh.duckdb"
    cli("import", HISTORY / "runs.jsonl.gz", "--db", fresh)
    found = {
        "alerts": all_alerts(cli, store),
        "from the runs alone": {"alerts": ask(cli, fresh, "alerts", "--all")},
    }
    commit = {run["run"]: run["commit"] for run in ask(cli, store, "runs")}
    for name, (base, head) in {
        "no change, with little history": ("amd-2", "amd-3"),
        "no change": ("amd-19", "amd-20"),
        "one kernel of a library": ("nvidia-5", "nvidia-6"),
        "runs of one commit that disagree": ("amd-7", "amd-8"),
        "a failure": ("nvidia-13", "nvidia-14"),
        "a mended failure": ("nvidia-14", "nvidia-13"),
        "a head that did not finish": ("nvidia-16", "nvidia-17"),
        "one kernel": ("amd-21", "amd-22"),
        "faster": ("amd-22", "amd-21"),
        "across a hidden run": ("amd-34", "amd-36"),
        "first to last": ("amd-1", "amd-40"),
    }.items():
        device = "Made-up AMD card" if base.startswith("amd") else "Made-up NVIDIA card"
        found[name] = gate(cli, store, commit[base], commit[head], "--device", device)
    found["two runs"] = gate(cli, store, "amd-8", "amd-8-again")
    found["both devices"] = gate(cli, store, commit["amd-15"], commit["amd-16"])
    return found


def builds(subject, cli, sample):
    """The cache hands back old code hashes, so only Wave uses it: its builds are the slow ones."""
    store, naming = f"{subject}.duckdb", ["--commit", "1" * 40, "--date", "2025-01-01"]
    for target, backend, chosen, variants in BUILDS[subject]:
        selection = ["--backend", backend, "--problem", ",".join(chosen), "--variant", variants]
        cold = [] if backend == "wave" else ["--cold"]
        cli("build", *cold, "--target", target, *selection, *naming, "--db", store)
    rows = select(
        store,
        """SELECT problem, backend, variant, device, status, toolchain,
                  source_hash, flags_hash, artifact, code_hash, codegen
           FROM measurements ORDER BY ALL""",
    )
    for row in rows:
        row |= {key: json.loads(row[key] or "null") for key in ("toolchain", "codegen")}
    return {"builds": rows}


# Each takes a way to run the command, and the sample's store. It writes to the working directory.
SUBJECTS = {
    "views": views,
    "problems": problems,
    "sample-alerts": sample_alerts,
    "sample-comparisons": sample_comparisons,
    "history": history,
    **{subject: partial(builds, subject) for subject in BUILDS},
}


def recorded(subject):
    return json.loads(gzip.decompress((RECORDED / f"{subject}.json.gz").read_bytes()))


_SENTENCES = {"title", "evidence", "explanation", "reason", "notes", "reproduce"}
_LISTS_OF_PHRASES = {"changed", "unfinished"}
_COUNTS_BY_PHRASE = {"left_out", "unchecked"}


def _fact_in_prose(key, record):
    """What rewording leaves of a value, or `None` if the value is no prose."""
    value = record[key]
    if key in _SENTENCES or (key == "verdict" and "rows" in record):
        return "given" if value else "empty"
    if key in _LISTS_OF_PHRASES:
        return len(value)
    if key in _COUNTS_BY_PHRASE and isinstance(value, dict):
        return sorted(value.values())
    if key in _COUNTS_BY_PHRASE:  # A row has its own phrase under the same name.
        return "given" if value else "empty"
    return None


def _by_name(records):
    """So that one more or fewer is one difference, and shifts no other."""
    seen, named = Counter(), {}
    for record in records:
        keys = ("problem", "backend", "variant", "kind", "commit", "device")
        name = " ".join(record[key] for key in keys if record.get(key))
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name} #{seen[name]}"] = record
    return named


def _holds_records(value):
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def differences(old, new, path="", tolerance=lambda path: 1e-6):
    """Yields `facts` or `prose`, and a line. A key that only `new` has is no difference."""
    if _holds_records(old) and _holds_records(new):
        old, new = _by_name(old), _by_name(new)
        yield from (("facts", f"{path}/{name} is new") for name in new if name not in old)
        if path.endswith("/alerts") and old.keys() == new.keys() and list(old) != list(new):
            yield "facts", f"{path} are in another order"
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            place = f"{path}/{key}"
            if key not in new:
                yield "facts", f"{place} is gone"
            elif (fact := _fact_in_prose(key, old)) is None:
                yield from differences(old[key], new[key], place, tolerance)
            elif old[key] != new[key]:
                yield from differences(fact, _fact_in_prose(key, new), place)
                yield "prose", f"{place}\n  - {old[key]}\n  + {new[key]}"
    elif isinstance(old, float) and isinstance(new, float):
        if not math.isclose(old, new, rel_tol=tolerance(path)):
            yield "facts", f"{path}: {old} became {new}"
    elif old != new or type(old) is not type(new):
        yield "facts", f"{path}: {old!r} became {new!r}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=["facts", "prose", "write"])
    parser.add_argument("subjects", nargs="*", metavar="SUBJECT", help=", ".join(SUBJECTS))
    options = parser.parse_args()
    if set(options.subjects) - SUBJECTS.keys() or (
        options.action == "write" and not options.subjects
    ):
        parser.error(f"name subjects among {', '.join(SUBJECTS)}")

    for name in [name for name in os.environ if name.startswith(("KERNWATCH_", "GITHUB_"))]:
        del os.environ[name]
    os.environ["KERNWATCH_CONFIG"] = str(HISTORY / "settings.toml")
    os.environ["XDG_CACHE_HOME"] = str(CHECKOUT / ".test_cache")
    if paths := os.environ.get("PYTHONPATH"):
        os.environ["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, paths.split(os.pathsep)))
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        sample = import_sample(Path(scratch))
        for subject in options.subjects or SUBJECTS:
            found = SUBJECTS[subject](in_process_of_its_own, sample)
            if options.action == "write":
                text = json.dumps(found, separators=(",", ":"))
                (RECORDED / f"{subject}.json.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
                continue
            for kind, line in differences(recorded(subject), found):
                if kind == options.action:
                    print(f"{subject}{line}")


if __name__ == "__main__":
    main()
