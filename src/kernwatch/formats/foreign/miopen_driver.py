"""MIOpenDriver's output: it echoes its command, and then prints a time for each direction."""

import math
import re
from dataclasses import dataclass, field

from kernwatch.errors import InputError
from kernwatch.formats.foreign.cells import microseconds
from kernwatch.formats.foreign.devices import usual_device
from kernwatch.formats.foreign.sheet import Format, LogReader, OmittedError, Row, Sheet
from kernwatch.formats.problem_lists.listed import Listed, Unstated
from kernwatch.formats.problem_lists.logs import log_lines
from kernwatch.formats.problem_lists.miopen import command_in, conv_problems, read_command
from kernwatch.model.dtypes import FP8
from kernwatch.model.kernel import variant_name
from kernwatch.ops import Problem
from kernwatch.ops.conv_base import ConvProblem

NAME = "MIOpenDriver"
# Patterns are for lines in lower case, with single spaces.
_PASS = r"(forward|backwards? data|backwards? weights) conv\.? "
_TIME = re.compile(rf"gpu kernel time {_PASS}elapsed: ?(\S*) ?([a-z]*)")
_SOLUTION = re.compile(rf"miopen {_PASS}algorithm: \S+ solution: (\d+)/")
_STATS = re.compile(r"stats: (fwd|bwdd|bwdw)-conv\w*,(.*)")
_VERDICT = re.compile(
    r"(forward) convolution (verifies|failed)"
    r"|backwards? convolution (data|weights) (verifies|failed)"
)
_RUN_FAILED = re.compile(r"run(forward|backward)gpu\(\) failed")
_CRASH = re.compile(
    r"miopen error|\(\) failed, rc|memory access fault|segmentation fault|core dumped|what\(\):"
)
_LIBRARYS_OWN = re.compile(r"logcmd|miopen\(\w+\):|miopenconvolution\w+:")
_BANNER = re.compile(r"gpu model: (?:\d+ x )?([^;]{1,100});", re.I)
_TARGET = re.compile(r"raw device name: (gfx[\da-f]{3,4})(?:[: ]|$)")
_OUTPUT = re.compile(
    r"gpu\s+kernel\s+(?:min\s+|avg\s+)?time\s|stats:\s+(?:fwd|bwd[dw])-conv|gpu\(\)\s+failed"
)
_NO_TIME = "the driver printed no time for it, as when -t 1 is missing"
_NUMBER = re.compile(r"\d{1,20}(\.\d{1,9})?", re.ASCII)


@dataclass
class _Pass:
    """What was printed of one direction."""

    line: int
    time: tuple[str, str]
    solution: str | None
    # Its FLOP count and GFLOP/s.
    stats: tuple[float, float] | None = None
    has_stats: bool = False
    wrong: str | None = None


@dataclass
class _Run:
    line: int
    command: str | None
    # The library logged the command, and the driver's own echo is missing.
    is_logged: bool = False
    # The environment names the solver.
    is_forced: bool = False
    # It has one time too many, and the command before it had none.
    is_mixed: bool = False
    passes: dict[int, _Pass] = field(default_factory=dict)
    # Of directions that have no time: the status and the reason.
    verdicts: dict[int, tuple[str, str]] = field(default_factory=dict)
    crash: str | None = None

    @property
    def is_silent(self) -> bool:
        return not (self.passes or self.verdicts or self.crash)


def _direction(name: str) -> int:
    return 2 if name.endswith(("weights", "bwdw")) else int(name.endswith(("data", "bwdd")))


class _Log:
    def __init__(self, sheet: Sheet) -> None:
        self.sheet = sheet
        self.runs = [_Run(0, None)]
        self.logged: str | None = None
        self.solutions: dict[int, str] = {}
        self.last_line = 0

    def add(self, number: int, written: str) -> None:
        written = " ".join(written.replace("**", "").replace("`", "").split())
        line, run = written.lower(), self.runs[-1]
        # A shell's line and the echo may have been pasted as one.
        if command := command_in(written[max(written.rfind(f" {NAME} "), 0) :]):
            if _LIBRARYS_OWN.search(line):
                self.logged = command
            else:
                self._start(_Run(number, command, is_forced="find_only_solver=" in line))
        elif found := _TIME.search(line):
            self._time(number, _direction(found[1]), (found[2], found[3]))
        elif found := _STATS.search(line):
            self._stats(number, _direction(found[1]), found[2].replace(",", " ").split())
        elif found := _SOLUTION.search(line):
            self.solutions[_direction(found[1])] = found[2][:20]
        elif found := _VERDICT.search(line):
            direction, reason = _direction(found[1] or found[3]), written[found.start() :][:200]
            is_wrong = found[0].endswith("failed")
            # Both gradients are checked after both have run, and the library logs each apart.
            recent = self.runs[-2:] if run.is_logged else [run]
            if own := next(
                (r.passes[direction] for r in recent[::-1] if direction in r.passes), None
            ):
                own.wrong = reason if is_wrong else own.wrong
            else:
                run.verdicts.setdefault(direction, ("wrong" if is_wrong else "ok", reason))
        elif found := _RUN_FAILED.search(line):
            for direction in (0,) if found[1] == "forward" else (1, 2):
                run.verdicts[direction] = "run_failed", written[found.start() :][:200]
        elif found := _CRASH.search(line):
            run.crash = run.crash or written[:200]
        elif found := _BANNER.search(written):
            self.sheet.ran_on_device(usual_device(found[1]))
        elif found := _TARGET.search(line):
            self.sheet.ran_on(found[1])
        if line:
            self.last_line = number

    def _start(self, run: _Run) -> None:
        before = self.runs[-1]
        if before.command and before.is_silent:
            # The line that was typed, which may hold variables and redirections.
            is_typed = before.line == self.last_line and "$" in before.command.replace("-$", "")
            if is_typed or _words(before.command) == _words(run.command or ""):
                run.is_forced |= self.runs.pop().is_forced
        self.runs.append(run)
        self.logged, self.solutions = None, {}

    def _time(self, number: int, direction: int, time: tuple[str, str]) -> _Pass:
        run = self.runs[-1]
        if direction in run.passes or run.is_logged or not run.command:
            if run.command and not self.logged and len(self.runs) > 2:
                run.is_mixed = self.runs[-2].is_silent
            self.runs.append(run := _Run(number, self.logged, is_logged=True))
        self.logged = None
        run.passes[direction] = own = _Pass(number, time, self.solutions.pop(direction, None))
        return own

    def _stats(self, number: int, direction: int, values: list[str]) -> None:
        """The sizes come in no fixed order. The last six values do, and end in the time."""
        is_whole = len(values) in (13, 15) and all(map(_NUMBER.fullmatch, values))
        own = self.runs[-1].passes.get(direction)
        if not own or own.has_stats:
            has_time = is_whole and len(values[-1].partition(".")[2]) == 6
            own = self._time(number, direction, (values[-1], "ms") if has_time else ("", ""))
        own.has_stats = True
        if is_whole:
            own.stats = float(values[-6]), float(values[-3])


def _words(command: str) -> list[str]:
    return re.sub(r"""['"\\]""", "", re.split(r" \d?>| [|;#]| &", command)[0]).split()


def _fits(lower: str) -> bool:
    if ":" not in lower and "(" not in lower:
        return False
    is_named = "miopendriver" in lower or "conv. " in lower or "-conv" in lower
    return is_named and _OUTPUT.search(lower) is not None


def _read(sheet: Sheet, text: str) -> None:
    sheet.written_by(NAME)
    log = _Log(sheet)
    for number, line, _ in log_lines([text]):
        log.add(number, line)
    backend = sheet.tools_backend("miopen")
    for run in log.runs:
        _read_run(sheet, run, backend)


def _read_run(sheet: Sheet, run: _Run, backend: str) -> None:
    problems: dict[int, Problem] = {}
    try:
        flags, problems = _command(sheet, run)
    except InputError as error:
        is_untimed = run.is_silent and not isinstance(error, Unstated)
        why = OmittedError(_NO_TIME) if is_untimed else error
        lines = [own.line for own in run.passes.values()] or [run.line] * bool(run.command)
        for line in lines:
            with sheet.reading(line):
                raise why from None
        return
    for direction, own in run.passes.items():
        with sheet.reading(own.line):
            if direction not in problems:
                raise InputError(
                    f"The command at line {run.line} does not run this direction. Put each "
                    "command above its own output."
                )
            variant = _variant(run, flags, problems[direction], own.solution)
            row = _timed(Row(own.line, problems[direction], backend, None, variant=variant), own)
            mixed = "the output of several runs is mixed, so it may be another command's"
            sheet.rows.append(row._replace(suspect=mixed) if run.is_mixed else row)
    untimed = [direction for direction in problems if direction not in run.passes]
    if run.is_logged or not untimed:
        return
    verdicts = {untimed[0]: ("run_failed", run.crash)} if run.crash else {}
    verdicts |= {at: run.verdicts[at] for at in untimed if at in run.verdicts}
    with sheet.reading(run.line):
        failed = [
            (problems[at], *verdict) for at, verdict in verdicts.items() if verdict[0] != "ok"
        ]
        if not failed:
            raise OmittedError(_NO_TIME)
        for problem, status, reason in failed:
            row = Row(run.line, problem, backend, None, variant=_variant(run, flags, problem))
            sheet.rows.append(row._replace(status=status, reason=reason))


def _command(sheet: Sheet, run: _Run) -> tuple[dict[str, str], dict[int, Problem]]:
    if not run.command:
        raise InputError(
            "No command says what this time is of, and the stats line lacks the type, padding "
            "and layout. Put the line `MIOpenDriver conv ...` above each run's output."
        )
    operator, flags = read_command(run.command)
    problems = conv_problems(operator, flags, sheet, is_logged=run.is_logged)
    if flags["bias"] not in ("", "0"):
        sheet.assume("The driver adds a bias with a kernel of its own, whose time is not read.")
    return flags, {
        direction: sheet.on_device(Listed(problem, any_fp8=problem.dtype in FP8))
        for direction, problem in problems.items()
    }


def _variant(run: _Run, flags: dict[str, str], problem: Problem, ran: str | None = None) -> str:
    """What a search picks is the default. The library logs its own pick as -S."""
    settings: dict[str, object] = {}
    asked = "" if run.is_logged else flags["solution"]
    if asked == "0" and not run.is_forced:
        settings["mode"] = "immediate"
    elif run.is_forced or (asked and not asked.startswith("-")):
        # By its number, whether -S gives that or its name.
        settings["solution"] = ran or re.sub(r"\W+", "_", asked[:80], flags=re.ASCII) or "forced"
    if problem.dtype == "f32" and flags["math_type"] in ("0", "1"):
        settings["math"] = "tf32" if flags["math_type"] == "0" else "f32"
    if flags["use_hip_graph"] not in ("", "0"):
        settings["launch"] = "graph"
    return variant_name(settings)


def _timed(row: Row, own: _Pass) -> Row:
    value, unit = own.time
    if unit != "ms":
        raise InputError("The line is cut off before its time in ms ends. Copy it again.")
    time_us = microseconds(value.replace(",", "."), unit)
    if own.wrong:
        return row._replace(time_us=time_us).as_wrong(own.wrong)
    if not own.stats or not isinstance(row.problem, ConvProblem):
        return row._replace(time_us=time_us)
    count, gflops = own.stats
    scale = _flop_scale(row.problem, count) / 1000
    return row._replace(time_us=time_us, tflops=gflops * scale, rounding=scale / 2)


def _flop_scale(problem: ConvProblem, count: float) -> float:
    """From the driver's FLOPs to ours, if its count is one that it is known to give.

    It counts the larger side's pixels when transposed, as old releases do for backward data. Those
    also leave out the groups, and a 3-D count may hold the depth twice.
    """
    flops, axes, depth = problem.flops, problem.axes, problem.axes[0]
    per_pixel = flops // math.prod(axis.out for axis in axes)
    known = (
        own * groups * again
        for own in (flops, per_pixel * math.prod(axis.size for axis in axes))
        for groups in (1, problem.groups)
        for again in ((1, depth.size, depth.out) if len(axes) == 3 else (1,))
    )
    return flops / count if any(math.isclose(count, own) for own in known) else 1.0


FORMATS = [
    Format(
        NAME,
        about="""The output of `conv` commands run with `-t 1`, each under its echoed command. Each
        direction is a result of its own op, on the backend `miopen`, and its time is the GPU
        kernel time. The solution that a search picks is the default variant; `-S 107` is
        `solution=107`, and `-S 0` is `mode=immediate`. A failed verification is `wrong`. Other
        operators, such as `bnorm`, are left out.""",
        log=LogReader(_fits, _read),
    )
]
