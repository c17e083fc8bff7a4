"""`--clock` and its setting: which wins, where they are refused, and what they reach."""

import pytest

from kernwatch.errors import InputError
from kernwatch.formats.runfile import read_run_file
from kernwatch.model.device import Card
from kernwatch.runner.measure.host import cpu_card
from kernwatch.runner.measure.lane import Scheduler
from kernwatch.settings import load_settings
from kernwatch.workflows.jobs import choose_clock

GPU, CPU = Card("MI300X", "gfx942"), cpu_card()
SMALL = "gemm-8x8x8-nn-f32-f32-f32"
TORCH = ["--commit", "abcd1234", "--problem", SMALL, "--backend", "torch"]


@pytest.fixture
def set_clock(tmp_path, monkeypatch):
    (file := tmp_path / "kernwatch.toml").touch()
    monkeypatch.setenv("KERNWATCH_CONFIG", str(file))
    return lambda name: file.write_text(f'clock = "{name}"' if name else "")


@pytest.mark.parametrize(
    ("flag", "series", "setting", "card", "chosen"),
    [
        (None, None, None, GPU, None),
        (None, None, "events", GPU, "events"),
        (None, None, "events", None, "events"),
        ("profiler", None, "events", GPU, "profiler"),
        (None, "profiler", "events", GPU, "profiler"),
        ("host", "profiler", "events", GPU, "host"),
        (None, "rocblas-bench", None, GPU, None),
        (None, None, "events", CPU, None),
        (None, "profiler", None, CPU, None),
        ("host", None, "profiler", CPU, "host"),
    ],
)
def test_the_flag_wins_then_the_series_then_the_setting(
    set_clock, flag, series, setting, card, chosen
):
    set_clock(setting)
    assert choose_clock(flag, card, load_settings(), series) == chosen


def test_an_unknown_clock_is_refused(set_clock):
    with pytest.raises(InputError, match="Choose from: events, host, profiler"):
        choose_clock("wall", GPU, load_settings())
    set_clock("wall")
    with pytest.raises(InputError, match=r"clock .*wall"):
        load_settings()


@pytest.mark.parametrize("clock", ["profiler", "events"])
@pytest.mark.parametrize(
    "command",
    [
        ["collect", *TORCH],
        ["collect", *TORCH, "--scheduler", "not an address"],
        ["backfill", "3.9.0"],
        ["bisect", "3.1.0", "3.9.0", "--problem", SMALL],
    ],
)
def test_a_gpus_clock_is_refused_on_the_cpu_before_any_work(cli, db, command, clock):
    done = cli(*command, "--device", "cpu", "--clock", clock, status=2)
    assert done.err.startswith(f"Error: --clock {clock} needs a GPU") and not db.exists()


@pytest.mark.parametrize(
    "command",
    [
        ["backfill", "3.9.0", "--target", "gfx942"],
        ["bisect", "3.1.0", "3.9.0", "--problem", SMALL, "--target", "gfx942"],
        ["bisect", "3.1.0", "3.9.0", "--problem", SMALL, "--codegen", "spills", "--device", "cpu"],
    ],
)
def test_a_command_that_times_nothing_takes_no_clock(cli, command):
    assert "--clock" in cli(*command, "--clock", "host", status=2).err


def test_the_clock_reaches_the_lanes_and_only_its_own_run_resumes(
    cli, tmp_path, monkeypatch, set_clock
):
    seen = []

    def interrupted(scheduler, _entries):
        seen.append(scheduler._shared.clock)
        raise OSError("interrupted")

    monkeypatch.setattr(Scheduler, "run", interrupted)
    set_clock("events")
    cli("build", "--target", "cpu", *TORCH, "--out", tmp_path / "built")
    for command in (["collect", "--device", "cpu", *TORCH], ["measure", tmp_path / "built"]):
        command += ["--resume", "--output", output := tmp_path / f"{command[0]}.jsonl"]
        assert "needs a GPU" in cli(*command, "--clock", "events", status=2).err
        cli(*command, status=3)
        assert "a new run starts" in cli(*command, "--clock", "host", status=3).err
        assert "Resuming the run" in cli(*command, "--clock", "host", status=3).err
        assert len({data.run.id for data in read_run_file(output)}) == 2
    assert seen == [None, "host", "host"] * 2
