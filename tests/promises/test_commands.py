"""The released manual's command lines, flags and JSON keys work."""

import gzip
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.core import TyperCommand

from promises.manual import BASE, EXAMPLES, HEAD, LATER_RELEASE, PROBLEM, REFERENCE
from promises.recording import CHECKOUT

# Flags that were given up on purpose, as (command, flag). Each needs its step in CHANGELOG.md.
BREAKS = set()
REQUIRED_FLAGS = {"build": "--target cpu", "measure": "--output x", "roofline": "--plot x.png"}

# These need a GPU, a network, a build or a pull request, or do not end.
ONLY_PARSED = {"backfill", "bisect", "build", "collect", "comment", "confirm", "dashboard"}
ONLY_PARSED |= {"doctor", "measure", "toolchain"}

# Made-up times, in iree-kernel-benchmark's columns.
GEMM_CSV = """index,tag,name,M,N,K,dtype,tA,tB,mean_microseconds,arithmetic_intensity,tflops,ok
0,square,gemm_1000_1000_1000_f16_f32,1000,1000,1000,f16,N,N,100.0,333.3,20.0,True
"""
CONV_CSV = """index,tag,name,B,H,W,C,P,Q,F,S,input_dtype,output_dtype,mean_microseconds,tflops,ok
0,resnet,conv_2d_nhwc_hwcf_1x10x10x100x1x1x100_f16xf16xf32_stride1,1,10,10,100,1,1,100,1,f16,f32,10.0,0.2,True
"""
NIGHT = f"2024-10-15.sha_{'7' * 40}.timestamp_1728950400"
HISTORY_CSV = "series,position,value\n" + "".join(
    f"a,{night},{100 + 50 * (night > 20) + night % 3}\n" for night in range(40)
)
INPUTS = {
    **dict.fromkeys(["iree_gemm.csv", "gemm.csv", "old.csv", "new.csv"], GEMM_CSV),
    **dict.fromkeys(["iree_conv.csv", "conv.csv"], CONV_CSV),
    **{f"{top}/{NIGHT}/iree_gemm.csv": GEMM_CSV for top in ("nightly", "old-nights")},
    "history.csv": HISTORY_CSV,
}


@pytest.fixture
def parse(cli, monkeypatch):
    """Requires the command's real parser to accept the words, and runs nothing."""
    reached = []
    monkeypatch.setattr(TyperCommand, "invoke", lambda *_: reached.append(True))

    def run(*words):
        reached.clear()
        cli(*words)
        assert reached, words

    return run


def test_the_whole_manual_was_read():
    assert len(EXAMPLES) == 96
    assert sum(len(flags) for _, flags in REFERENCE.values()) == 305


@pytest.mark.parametrize("words", [e for e in EXAMPLES if e[0] in ONLY_PARSED], ids=shlex.join)
def test_an_example_parses(words, parse):
    parse(*words)


@pytest.mark.parametrize("command", REFERENCE)
def test_a_command_takes_its_arguments_and_flags(command, parse):
    usage, flags = REFERENCE[command]
    required = ["x"] * usage.count("{")
    start = [*command.split(), *REQUIRED_FLAGS.get(command, "").split()]
    parse(*start, *required)
    parse(*start, *["x"] * (len(usage.split()) + usage.count("...")))
    for flag, placeholder in flags.items():
        if (command, flag) in BREAKS:
            assert flag in (CHECKOUT / "CHANGELOG.md").read_text()
        elif placeholder.startswith("<"):
            for choice in placeholder.strip("<>").split("|"):
                parse(*start, *required, flag, choice)
        else:
            parse(*start, *required, flag, *["1"] * bool(placeholder))


def test_parsing_can_fail(parse):
    for words in ["runs", "--no-such-flag"], ["runs", "x"], ["runs", "--format", "x"], ["measure"]:
        with pytest.raises(AssertionError):
            parse(*words)


def runs(cli):
    return cli("runs", "--format", "json").json()


@pytest.fixture
def inputs(filled):
    for name, text in INPUTS.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    for name in "run.jsonl", "runs.jsonl", "old/kernwatch.runs/run.jsonl":
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(gzip.decompress(LATER_RELEASE.read_bytes()))
    shutil.copytree("nightly", "bucket")
    Path("backups").mkdir()


def first_alert(cli):
    return cli("alerts", "--format", "json").json()[0]


def stand_in(word, cli):
    """For what the manual makes up. A folder takes the bucket's place."""
    if word.startswith("784c"):
        return first_alert(cli)["id"][: len(word)]
    known = {"7442809": BASE, "$BASE": BASE, "a39bb2f": HEAD, "$HEAD": HEAD, "ID": PROBLEM}
    known |= {"FILE": "history.csv", "/backups/": "backups/", "s3://team-bucket/results": "bucket"}
    return known.get(word, word)


# Examples that start so need an earlier step, and have tests of their own below.
IN_STEPS = r"(un)?hide|runs --hidden|publish|import s3:\S*$|notify|results --best|compare --fail"
RUN_ALONE = [e for e in EXAMPLES if e[0] not in ONLY_PARSED and not re.match(IN_STEPS, " ".join(e))]


@pytest.mark.parametrize("example", RUN_ALONE, ids=shlex.join)
def test_an_example_runs(example, cli, inputs):
    command, *words = (stand_in(word, cli) for word in example)
    done = cli(command, *words, status=1 if "--fail-on-regression" in words else 0)
    made = re.findall(r"--(?:plot|output|notes) (\S+)", " ".join(words))
    if command == "diff":
        assert "+++ new/assembly.ptx" in done.out or Path("bug.zip").stat().st_size
    elif command == "import":
        assert len(runs(cli)) == (2 if "--dry-run" in words else 3)
    elif command == "backup":
        (copy,) = Path("backups").glob("*.backup-*.duckdb")
        assert cli("runs", "--db", copy, "--format", "json").json() == runs(cli)
    elif command == "rebuild":
        assert len(runs(cli)) == 2
    elif command == "triage":
        shown = cli("alerts", words[0], "--format", "json").json()
        assert [shown[0][key] for key in ("state", "note", "link")] == words[1::2]
    elif made:
        assert all(Path(name).stat().st_size for name in made)
    elif command != "check":
        assert done.out.strip()


def test_a_pull_requests_gate_parses(parse):
    parse("compare", "--fail-on-regression")


def test_the_best_variant(cli, tmp_path):
    problem = "gemm-64x64x64-nn-f16-f32-f32"
    rows = f"problem,variant,time_us\n{problem},default,9\n{problem},tile=64x64x32,7\n"
    (tmp_path / "iree.csv").write_text(rows)
    cli("import", tmp_path / "iree.csv", "--commit", "7" * 40, "--device", "MI300X")
    (best,) = cli("results", "--best", "--format", "json").json()
    assert (best["variant"], best["time_us"], best["default_us"]) == ("tile=64x64x32", 7, 9)


def test_hiding(cli, filled):
    before = runs(cli)
    cli("hide", "latest", "--reason", "the fan had stopped")
    (hidden,) = cli("runs", "--hidden", "--format", "json").json()
    assert hidden["hidden_reason"] == "the fan had stopped" and hidden["hidden_at"]
    assert runs(cli) == before[:1]
    cli("unhide", hidden["run"])
    assert runs(cli) == before


def test_publishing(cli, filled):
    cli("publish", "bucket")
    (folder,) = Path("bucket").glob(f"*.sha_{HEAD}*.timestamp_*")
    names = {re.sub(r"\..*\.kw-[^.]*", "", file.name) for file in folder.iterdir()}
    assert names >= {"report.html", "run.jsonl.gz", "results_gemm.csv", "compare.csv"}
    assert names >= {"roofline_combined.png", "roofline_gemm.png", "manifest.json"}
    cli("import", "bucket", "--db", "other.duckdb")
    (fetched,) = cli("runs", "--db", "other.duckdb", "--format", "json").json()
    assert fetched["run"] == runs(cli)[-1]["run"]


def test_notifying(cli, filled, webhook, monkeypatch):
    monkeypatch.setenv("KERNWATCH_WEBHOOK", webhook.url)
    monkeypatch.setenv("KERNWATCH_URL", "https://perf.example.com")
    assert cli("notify", "--dry-run").out and not webhook.received
    cli("notify")
    (message,) = webhook.received
    assert message["event"] == "alerts" and message["text"]
    listed = {alert["id"]: alert for alert in cli("alerts", "--format", "json").json()}
    assert message["alerts"]
    for sent in message["alerts"]:
        assert sent.keys() == listed[sent["id"]].keys() - {"kernels", "issue_url"}
        assert sent["url"] == f"https://perf.example.com/alerts?id={sent['id']}"


# Those of `problems`, `alerts` and `compare` are in the recordings.
RESULT_KEYS = """acc_dtype backend batch branch card clock code_hash codegen commit date device
    device_kernels dtype k m n noise note op out_dtype problem project reason run samples_us settled
    status suspect tags tflops time_us toolchain trans_a trans_b variant"""
KEYS = {
    "results --op gemm": RESULT_KEYS,
    "export --op gemm": f"""{RESULT_KEYS} artifact check_error commit_date driver events flags_hash
        host kind log merge_base method order_source pull_request source_hash span_us state
        target""",
    "runs": """branch commit commit_date date device failed finished host kernels kind merge_base ok
        order_source planned project pull_request run shards started state""",
    "triage 784c accepted": "alert link note state time",
    "detect history.csv": "position ratio series",
    "import run.jsonl": """assumptions error failed file format known read refusals refused results
        runs stored summaries suspect""",
}


@pytest.mark.parametrize("line", KEYS)
def test_json_has_the_released_keys(line, cli, inputs):
    words = [stand_in(word, cli) for word in line.split()]
    assert set(KEYS[line].split()) <= cli(*words, "--format", "json").json()[0].keys()


def test_check_has_its_keys_and_exit_status(cli, filled):
    next(Path("store.runs").glob("*.gz")).unlink()
    found = cli("check", "--format", "json", status=3).json()[0]
    assert (found["severity"], found["check"]) == ("error", "run_files")
    assert found["subject"] and found["problem"] and found["fix"]
