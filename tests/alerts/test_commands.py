"""`compare`, `alerts`, `triage` and `detect`, as scripts use them."""

import csv
import gzip
import io
import re

import numpy as np
import pytest
from markdown_it import MarkdownIt

from kernwatch.alerts.listing import alert_kernels
from kernwatch.report.markdown import MAX_COMMENT, alert_markdown
from kernwatch.settings import load_settings
from kernwatch.store.ingest import ingest
from made_up import sha
from nights import KERNELS, LARGE, alerts, kernels, large_by, night

ROW_KEYS = {
    *("problem", "op", "m", "n", "k", "dtype", "device", "clock", "backend", "variant"),
    *("base_us", "head_us", "ratio", "verdict", "cause"),
}
NASTY = "<img src=x> [a](http://b.example) @octocat #12 `c` *d* | www.e.example\n# f"


@pytest.fixture
def slowed(store):
    ingest(store, [night(1), night(2), night(3, large_by(1.5))])


def test_the_gate_fails_on_a_slowdown_and_only_when_asked(cli, slowed):
    done = cli("compare", "latest~1", "latest", "--fail-on-regression", status=1)
    assert (
        done.out.startswith("Regression: 9 kernels slower") and "39 kernels not shown" in done.out
    )
    cli("compare", "latest~1", "latest")
    assert "No regression" in cli("compare", "latest~2", "latest~1", "--fail-on-regression").out


def test_compare_prints_the_promised_json_and_csv(cli, slowed):
    found = cli("compare", sha("c2")[:7], sha("c3")[:7], "--format", "json").json()
    assert (found["base"], found["head"]) == (sha("c2"), sha("c3"))
    assert f"/compare?base={sha('c2')}&head={sha('c3')}&as_of=" in found["url"]
    assert found["geomean_ratio"] > 1.05 and set(found["rows"][0]) >= ROW_KEYS
    text = cli("compare", "latest~1", "latest", "--format", "csv").out
    rows = list(csv.DictReader(io.StringIO(text)))
    assert {row["problem"] for row in rows if row["verdict"] == "slower"} == LARGE


def test_an_unknown_commit_is_bad_input(cli, slowed):
    assert "Unknown commit" in cli("compare", "deadbeef", "latest", status=2).err
    assert "Unknown commit" in cli("compare", "latest", "deadbeef", status=2).err


def test_two_files_that_differ_in_their_flags_are_compared(cli, tmp_path):
    def write(name, factor, *variants):
        rows = (f"{k.problem},iree,{v},{k.usual_us * factor}" for k in KERNELS for v in variants)
        (tmp_path / name).write_text("\n".join(["problem,backend,variant,time_us", *rows]))
        return tmp_path / name

    base, gate = write("a.csv", 1, "default", "stages=3"), "--fail-on-regression"
    head = write("b.csv", 2, "flags=--x", "stages=3+flags=--x")
    found = cli("compare", base, head, gate, "--format", "json", status=1).json()
    assert [row["ratio"] for row in found["rows"]] == pytest.approx([2] * 2 * len(KERNELS))
    assert f"{head}'s flags=--x is held against {base}'s default." in found["notes"]
    cli("compare", base, write("same.csv", 1.001, "flags=--x", "stages=3+flags=--x"), gate)
    either = write("either.csv", 1, "flags=--x", "flags=--y")
    assert "96 with no baseline" in cli("compare", base, either, gate, status=3).out


def test_the_best_variant_may_be_of_another_run_and_is_not_a_lucky_repeat(cli, store):
    ingest(store, [night(1)])
    assert "No problem has times of two variants" in cli("results", "--best").err
    for name, factors in {"stages=3": [0.8], "stages=4": [0.5, 0.9, 0.9]}.items():
        for at, factor in enumerate(factors):
            made = night(
                1, lambda _, f=factor: f, lambda _, n=name: {"variant": n}, id=f"{name[-1]}-{at}"
            )
            ingest(store, [made])
    rows = cli("results", "--best", "--format", "json").json()
    assert [row["variant"] for row in rows] == ["stages=3"] * len(KERNELS)


def test_two_files_are_compared_with_no_store(cli, db, tmp_path):
    for day, ratio in (("old", 1), ("new", 2)):
        lines = [
            "index,tag,name,M,N,K,dtype,tA,tB,mean_microseconds,arithmetic_intensity,tflops,ok"
        ]
        for m in range(512, 4097, 256):
            time_us = m * (ratio if m > 3000 else 1)
            tflops = 2 * m * 512 * 512 / time_us / 1e6
            lines.append(
                f"0,a,gemm_{m}_512_512_f16_tB,{m},512,512,f16,N,T,{time_us},1,{tflops},True"
            )
        (tmp_path / day).mkdir()
        (tmp_path / day / "iree_gemm.csv").write_text("\n".join(lines) + "\n")
    old, new = (tmp_path / day / "iree_gemm.csv" for day in ("old", "new"))
    done = cli("compare", old, new, "--fail-on-regression", status=1)
    assert "IREE GEMM with m ≥ 3072: 5 of 5 kernels, 2.00× slower" in done.out
    assert cli("compare", old, old).out.startswith("No regression")
    assert "Give two files" in cli("compare", old, "latest", status=2).err
    assert not db.exists()


def test_a_long_report_keeps_the_verdict_and_the_worst_rows(cli, store):
    of = kernels(1500)
    ingest(store, [night(1, of=of), night(2, lambda kernel: 2, of=of)])
    text = cli("compare", "latest~1", "latest", "--format", "markdown").out
    assert MAX_COMMENT / 2 < len(text.encode()) < MAX_COMMENT
    assert text.startswith("### Regression: 3,000 kernels slower") and "gemm-96000x" in text
    shown = text.count("\n| `gemm")
    assert f"{3000 - shown:,} milder rows cut" in text and text.count("[open in kernwatch](") == 2


def test_users_text_is_inert_in_markdown(cli, store):
    def fields(**values):
        return lambda kernel: (
            {"backend": NASTY, "variant": NASTY} | (values if kernel.large else {})
        )

    broken = fields(status="run_failed", reason=NASTY)
    ingest(store, [night(1, None, fields(), device=NASTY), night(2, None, broken, device=NASTY)])
    (alert,) = alerts(store)
    kernels = alert_kernels(store, [alert], settings=load_settings())
    for text, columns in (
        (cli("compare", "latest~1", "latest", "--format", "markdown").out, 8),
        (alert_markdown(alert, kernels, settings=load_settings()), 7),
    ):
        page = MarkdownIt("commonmark").enable("table").render(text)
        assert "&lt;img src=x&gt; [a]" in page and page.count("<td") == columns * len(LARGE)
        assert page.count("<a ") == page.count('<a href="http://localhost:8501/') > 0
        for live in ("<img", "<em>", "<h1>", "@octocat", "#12", "http://b", "www.e"):
            assert live not in re.sub('href="[^"]*"', "", page)


def test_alerts_prints_the_promised_json_and_how_to_reproduce(cli, slowed):
    (alert,) = cli("alerts", "--format", "json").json()
    assert (alert["kind"], alert["state"], alert["confirmed"]) == ("regression", "open", False)
    assert (alert["base_commit"], alert["commit"]) == (sha("c2"), sha("c3"))
    assert alert["url"].endswith(f"/alerts?id={alert['id']}") and alert["ratio"] > 1.4
    assert set(alert["kernels"][0]) >= ROW_KEYS
    assert f"collect --problem {alert['kernels'][0]['problem']}" in alert["reproduce"]
    assert (
        alert["title"] in cli("alerts").out and alert["reproduce"] in cli("alerts", alert["id"]).out
    )
    assert cli("alerts", "--dtype", "bf16", "--format", "json").json() == []


def test_triage_closes_an_alert_and_all_still_lists_it(cli, slowed):
    (alert,) = cli("alerts", "--format", "json").json()
    assert "meant" in cli("triage", alert["id"], "accepted", "--note", "meant").out
    assert "No open alerts" in cli("alerts").err
    (closed,) = cli("alerts", "--all", "--format", "json").json()
    assert (closed["state"], closed["note"]) == ("accepted", "meant")
    assert "goes with a state" in cli("triage", alert["id"], "--note", "x", status=2).err


def test_an_empty_store_has_no_alerts_and_is_not_made(cli, db):
    assert cli("alerts", "--format", "json").json() == [] and not db.exists()


@pytest.mark.parametrize(
    "line",
    [
        "min_change = 5",
        "min_change = nan",
        "min_change = -0.1",
        "mute = 'a'",
        "overdue_hours = nan",
        "x = 1",
    ],
)
def test_a_bad_setting_is_named(cli, configure, line):
    configure(f"[alerts]\n{line}")
    assert line.split()[0] in cli("alerts", status=2).err


def test_detect_reads_a_gzipped_history_and_keeps_names(cli, tmp_path):
    luck = np.random.default_rng(0).normal(1, 0.01, 40)
    rows = [
        f"{name},{100 + at},{luck[at] * (1.5 if name == '007' and at >= 20 else 1)}"
        for name in ("007", "NA")
        for at in range(40)
    ]
    path = tmp_path / "history.csv.gz"
    path.write_bytes(gzip.compress("\n".join(["series,position,value", *rows]).encode()))
    assert cli("detect", path, "--format", "json").json() == [
        {"series": "007", "position": 120, "ratio": pytest.approx(1.5, abs=0.02)}
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Cannot read"),
        (b"\xff\xfe\x00\x01,\xff\n1,2", "Cannot read"),
        (b"a,b\n1,2\n", "no column series"),
        (b"series,position,value\na,x,1\n", "whole number"),
        (b"series,position,value\na,1,1,5\n", "Cannot read"),
    ],
)
def test_detect_explains_a_bad_file(cli, tmp_path, content, message):
    (tmp_path / "bad.csv").write_bytes(content)
    assert message in cli("detect", tmp_path / "bad.csv", status=2).err
