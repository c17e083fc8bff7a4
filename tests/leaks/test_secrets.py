"""A backend prints its environment and fails in every way. No secret is kept anywhere."""

import gzip
import random
import runpy
import string

import duckdb
import pytest
from streamlit.testing.v1 import AppTest

from kernwatch import paths

COLLECT = ["collect", "--device", "cpu", "--commit", "abcd1234", "--backend", "faulty"]
SMALL = ["--problem", "gemm-8x8x8-nn-f32-f32-f32"]
FAULTS = {
    "build_dump_crash": "build_failed",
    "build_dump_error": "build_failed",
    "build_dump_raise": "build_failed",
    "build_dump_unsupported": "unsupported",
    "dump_crash": "run_failed",
    "dump_raise": "run_failed",
    "dump_unsupported": "unsupported",
    "dump_note": "ok",
}


@pytest.fixture
def secrets(faulty, tmp_path, monkeypatch):
    """Pieces of their values, so that one that was cut short is found too."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    chance = random.Random(0)

    def word(length, letters=string.ascii_letters + string.digits):
        return "".join(chance.choices(letters, k=length))

    prefixes = [
        "",
        "",
        "CUDA_",
        "HSA_",
        "TORCH_",
        "TRITON_",
        "IREE_",
        "LD_",
        "PYTHON",
        "KERNWATCH_",
    ]
    names = [prefix + word(9, string.ascii_uppercase) for prefix in prefixes]
    names += ["AZURE_STORAGE_KEY", "GH_PAT", "PGPASSWORD", "KERNWATCH_TOKEN"]
    values = {name: word(24) for name in names}
    # These two pass through `pass_env`. The second is longer than a reason may be.
    values |= {"FAULTY_A": word(24), "FAULTY_B": word(480)}
    for name, value in values.items():
        monkeypatch.setenv(name, value)
    password = word(24)
    monkeypatch.setenv("PTXAS_OPTIONS", f"--from=https://me:{password}@example.com")
    whole = [*values.values(), password]
    return [value[start : start + 12] for value in whole for start in range(0, len(value), 12)]


def contents(folder):
    """Every file's text. DuckDB and gzip would hide a secret from a search of the bytes."""
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        data = file.read_bytes()
        if file.suffix == ".duckdb":
            with duckdb.connect(file, read_only=True) as store:
                tables = [name for (name,) in store.sql("SHOW TABLES").fetchall()]
                yield file, str([store.sql(f"FROM {name}").fetchall() for name in tables])
        else:
            text = gzip.decompress(data) if file.suffix == ".gz" else data
            yield file, text.decode(errors="replace")


def test_no_secret_is_printed_stored_published_or_shown(cli, db, secrets, tmp_path):
    variants = ["--variant", ",".join(f"fault={fault}" for fault in FAULTS)]
    collected = cli(*COLLECT, *SMALL, *variants, "--output", tmp_path / "run.jsonl")
    cli("import", tmp_path / "run.jsonl")
    published = cli("publish", tmp_path / "published")
    cli("export", "--output", tmp_path / "export.csv")
    results = cli("results", "--format", "json")
    rows = {row["variant"].removeprefix("fault="): row for row in results.json()}
    assert {fault: row["status"] for fault, row in rows.items()} == FAULTS
    page = AppTest.from_file(paths.ROOT / "pages/runs.py").run(timeout=120)

    texts = {str(file.relative_to(tmp_path)): text for file, text in contents(tmp_path)}
    texts["page"] = "".join(element.proto.body for element in page.get("html"))
    texts["terminal"] = "".join(done.out + done.err for done in (collected, published, results))
    assert not [name for name, text in texts.items() if any(piece in text for piece in secrets)]
    # The environment did get as far as each of these.
    with_dump = {name.rpartition(".")[2] for name, text in texts.items() if "FAULTY_A" in text}
    assert with_dump >= {"duckdb", "jsonl", "gz", "json", "csv", "html", "page", "terminal"}


def test_a_build_that_failed_for_want_of_a_variable_is_tried_again(
    cli, faulty, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("FAULTY_LICENCE", "27000@licences")
    build = ["build", "--target", "cpu", *COLLECT[3:], *SMALL, "--variant", "fault=build_licensed"]
    for pass_env, outcome in (("", "build_failed"), ("FAULTY_LICENCE", "built")):
        monkeypatch.setenv("KERNWATCH_PASS_ENV", pass_env)
        store = "--db", tmp_path / f"{outcome}.duckdb"
        cli(*build, *store, status=None)
        (row,) = cli("results", *store, "--format", "json").json()
        assert row["status"] == outcome


def test_a_bisections_build_command_has_its_logins_and_shows_none(cli, secrets, tmp_path):
    scratch = runpy.run_path(str(paths.ROOT / "benchmarks/bisect_scratch.py"))
    commits = scratch["make_repository"](tmp_path / "repo", 2, harmless=set(), slow=1)
    command = 'env; echo "cannot log in with $GH_PAT or $FAULTY_A"; exit 1'
    where = "--repo", tmp_path / "repo", "--build-command", command, *SMALL
    done = cli("bisect", *commits, *where, "--codegen", "code_hash", "--target", "cpu", status=3)
    assert "cannot log in with *** or ***" in done.err
    texts = {file.name: text for file, text in contents(tmp_path)} | {"": done.out + done.err}
    assert "PGPASSWORD=***" in texts["build.log"]
    assert not [name for name, text in texts.items() if any(piece in text for piece in secrets)]
