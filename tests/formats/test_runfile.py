import gzip
import io
import json
import re

import numpy as np
import pytest

from kernwatch.errors import InputError, JobError
from kernwatch.formats.runfile import RunWriter, packed, read_run_file, read_runs
from kernwatch.model.metric import Metric
from made_up import gemm, result, run
from released import FIXTURES

DATA = run(
    "a",
    [
        result(
            gemm(8), samples_us=[99.0, 100.0], tags=["µ\n"], toolchain={"iree": "3"}, settled=False
        ),
        result(gemm(16), status="wrong", reason="off", noise=0.0, codegen={"vgprs": 1}),
    ],
)


@pytest.fixture
def path(tmp_path):
    with RunWriter(tmp_path / "run.jsonl") as writer:
        writer.write(DATA.run, *DATA.measurements)
        writer.end(complete=True)
    return writer.path


def edit(path, old, new):
    """On purpose, so the checksums go."""
    path.write_text(re.sub(r',"crc":"\w+"', "", path.read_text()).replace(old, new))


@pytest.mark.parametrize(
    "resave",
    [
        bytes,
        gzip.compress,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: "\n".join(
            json.dumps(json.loads(line), ensure_ascii=False) for line in data.splitlines()
        ).encode(),
    ],
)
def test_what_was_written_is_read(path, resave):
    path.write_bytes(resave(path.read_bytes()))
    (data,) = read_run_file(path)
    assert (data.run, data.measurements, data.complete) == (DATA.run, DATA.measurements, True)


def test_a_file_cut_anywhere_keeps_its_whole_lines_and_can_be_added_to(path):
    whole = path.read_bytes()
    for size in range(whole.index(b"\n") + 1, len(whole) - 1):
        path.write_bytes(whole[:size])
        (data,) = read_run_file(path)
        kept = len(data.measurements)
        assert not data.complete
        assert kept == len(re.findall(rb'"result".*\n', whole[: size + 1]))
        with RunWriter(path) as writer:
            writer.write(*DATA.measurements[kept:])
        assert read_run_file(path)[0].measurements == DATA.measurements


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format":2', '"format":3', "line 1: .* upgrade it"),
        ('"status":"wrong"', '"status":"odd"', "line 5: unknown status"),
        ('"tags":[', '"tags":[1,', "line 3: Expected `str`, got `int` at `tags"),
        ('"reason"', '"events":99999999999999999999,"reason"', "line 5: events is out"),
        ("99.0", "NaN", "line 3: .*samples_us"),
        ('"off"', '"\\ud800"', "line 5"),
        ('"reason"', '"reason', "line 5"),
    ],
)
def test_damage_is_named_by_its_line(path, old, new, message):
    edit(path, old, new)
    with pytest.raises(InputError, match=message):
        read_run_file(path)


@pytest.mark.parametrize("time", ["0", "-1", "NaN", "null"])
def test_a_time_that_cannot_be_one_is_invalid(path, time):
    edit(path, '"time_us":100.0', f'"time_us":{time}')
    first = read_run_file(path)[0].measurements[0]
    assert (first.status, first.time_us) == ("invalid", None)


def test_keys_of_a_later_release_are_passed_over(path):
    edit(path, '"status"', '"new":1,"status"')
    assert read_run_file(path)[0].measurements == DATA.measurements


def test_a_file_has_one_writer(path):
    with RunWriter(path), pytest.raises(JobError, match="Another collector"):
        RunWriter(path)


def test_any_changed_digit_is_caught(path):
    for whole in (path.read_bytes(), gzip.decompress(packed([DATA]))):
        for digit in re.finditer(rb"\d", whole):
            at = digit.start()
            changed = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
            with pytest.raises(InputError, match="line"):
                read_runs(io.BytesIO(changed.rstrip()), "changed")


def test_files_of_both_formats_can_be_joined(path):
    old = gzip.decompress((FIXTURES / "format1/runs.jsonl.gz").read_bytes())
    new = b"\xef\xbb\xbf" + path.read_bytes()
    first, *between, last = read_runs(io.BytesIO(new + old + new), "joined")
    assert first == last and first.measurements == DATA.measurements
    assert between == read_runs(io.BytesIO(old), "old")


def test_a_journal_of_format_1_is_resumed_with_metrics(path):
    lines = gzip.decompress((FIXTURES / "format1/runs.jsonl.gz").read_bytes()).splitlines(True)
    path.write_bytes(b"".join(lines[:3]) + lines[3][:20])
    (before,), size = read_run_file(path), Metric("size", "B")
    new = result(gemm(24), metrics={"size": 1.0}, code_hash="h", code_hash_kind=None)
    with RunWriter(path) as writer:
        writer.write(size, new)
        writer.end(complete=True)
    (data,) = read_run_file(path)
    assert (data.measurements, data.run.metrics) == ([*before.measurements, new], [size])
    assert data.complete and path.read_bytes().startswith(b"".join(lines[:3]))


def test_numpys_scalars_keep_their_types():
    values = {"settled": np.True_, "events": np.int64(3), "noise": np.float32(0.5)}
    (data,) = read_runs(io.BytesIO(packed([run("a", [result(gemm(8), **values)])])), "numpy")
    assert data.measurements == [result(gemm(8), settled=True, events=3, noise=0.5)]
