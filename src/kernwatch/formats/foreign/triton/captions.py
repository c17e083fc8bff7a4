"""What stands above a table: the report's title, and the command that made it.

Both are read into settings, under the names of the scripts' flags.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from kernwatch.errors import InputError
from kernwatch.formats.aligned import bare, is_numbered
from kernwatch.formats.foreign.cells import read_truth
from kernwatch.formats.foreign.sheet import Sheet
from kernwatch.formats.table import ALIGNED, Table, column_name

_LONGEST_LINE = 1000
_LINES_READ = 20_000
_STEM = re.compile(
    r"fused.attention|bench_mha|matmul.performance"
    r"|bench_(batched_|fused_)?gemm_a(fp)?\d{1,2}w|bench_batched_gemm_bf16"
    r"|(vector.add|softmax|group.gemm).performance|layer.norm.(back|for)ward"
)
# aiter's titles until it named each report after its script.
_OLD_TITLE = re.compile(
    r"(?:batched )?gemm (?:a\d{1,2}w\w{1,4}(?: \w{1,20}){0,4}|mxfp4 x mxfp4) benchmark"
)
_WORD = re.compile(r"[\w=.,+-]+")
_COMMAND = re.compile(
    r"(?:python[\d.]{0,5}\s(?:\s*-\w\s)?\s*|\./)(?:[\w.~-]{0,80}/){0,20}"
    r"(flash-attention|bench_\w{1,80}|gemm|tune_gemm)\.py(?=\s|$)"
)
_FLAG = re.compile(r"(?<!\S)--?([a-z][\w-]*)(?:(?:=|\s+)(?!-[a-z-])(\S+))?")
# These choose the rows, or what is printed.
_IDLE_FLAGS = {
    *("b", "hq", "hk", "sq", "sk", "m", "n", "k", "shape", "model", "model_configs", "fn", "mode"),
    *("fc1", "fc2", "o", "v", "print_vgpr", "bench_torch", "fused_bwd", "onekernel_bwd", "test"),
}
_IDLE_WORDS = {
    *("fused", "flash", "attention", "attn", "mha", "matmul", "gemm", "mm", "triton", "output"),
    *("bench", "benchmark", "benchmarks", "performance", "perf", "result", "results"),
}
_UNIT_WORDS = (
    (
        "unit",
        r"(?:(?:time|latency|throughput|bandwidth)-)?(?:in-)?([nmu]s|[tg]flops?|gb)(?:-?p?s)?",
    ),
    ("", r"(?:high|low)er-is-better"),
)
# A file's name may hold any other word, such as a machine's or a date.
TELLING_WORDS = {
    *("alibi", "bias", "dropout", "mask", "masked", "window", "sliding", "swa", "sink", "softcap"),
    *("paged", "decode", "sparse", "rope", "int8", "i8", "int4", "fp4", "fp64", "tf32", "relu"),
    *("leakyrelu", "gelu", "silu", "scaled", "grouped", "transposed", "persistent", "nt", "tn"),
    *("causal", "varlen", "true"),
}


@dataclass
class Caption:
    """All but `log` is in lower case."""

    title: str = ""
    # False if the file's name stands in for the title.
    is_printed: bool = False
    script: str = ""
    flags: dict[str, str] = field(default_factory=dict)
    # The lines since the table before.
    log: Sequence[str] = ()
    # What follows the title on its line.
    remark: str = ""

    @property
    def is_known(self) -> bool:
        return bool(_STEM.search(f"{self.script} {self.title}") or _OLD_TITLE.search(self.title))

    def settings(self, words: Sequence[tuple[str, str]], flags: Collection[str]) -> dict[str, str]:
        """`words` pairs a setting with its pattern in a title, whose group is the value."""
        title = self.title if self.is_printed else re.sub(r"\.[a-z]{2,4}$", "", self.title)
        return self._known_flags(flags) | self._settings_in(title, words)

    def flag_settings(self, flags: Collection[str]) -> dict[str, str]:
        """For a title that is only the script's name."""
        return self._known_flags(flags) | self._settings_in("", ())

    def _known_flags(self, known: Collection[str]) -> dict[str, str]:
        if others := [name for name in self.flags if name not in (*known, *_IDLE_FLAGS)]:
            raise InputError(
                f"kernwatch does not know the flag {others[0][:40]} of {self.script}.py, which may "
                "change what was measured. If that is not so, delete it and import again."
            )
        return {name: value for name, value in self.flags.items() if name in known}

    def _settings_in(self, title: str, words: Sequence[tuple[str, str]]) -> dict[str, str]:
        rest = re.sub(r"[^a-z0-9,]+", "-", f"{title} {self.remark}")
        rest = re.sub(r"\bbfloat(?=16)", "bf", re.sub(r"\bfloat(?=\d)", "fp", rest))
        settings: dict[str, str] = {}
        for name, pattern in (*words, *(_UNIT_WORDS if self.is_printed else ())):
            word = re.compile(rf"(?<![a-z0-9]){pattern}(?![a-z0-9])")
            values = set(word.findall(rest))
            if len(values) > 1 and name:
                raise InputError(
                    f"{self._place} gives {' and '.join(sorted(values)[:2])} for {name}. Keep one."
                )
            if values and name:
                settings.setdefault(name, values.pop())
            rest = word.sub("", rest)
        self._refuse_words(re.findall(r"[a-z0-9]+", rest))
        return settings

    @property
    def _place(self) -> str:
        title = f"{self.title} {self.remark}".strip()
        return f"The title {title[:120]}" if self.is_printed else "The file's name"

    def _refuse_words(self, words: Iterable[str]) -> None:
        others = (
            word
            for word in words
            if (word not in _IDLE_WORDS if self.is_printed else word in TELLING_WORDS)
        )
        if named := ", ".join(list(dict.fromkeys(others))[:10]):
            raise InputError(
                f"{self._place} has words that kernwatch does not know, and that may change what "
                f"was measured: {named}. If they do not, delete them and import again."
            )


def caption_of(sheet: Sheet, table: Table, before: Caption | None = None) -> Caption:
    """`before` is that of the table above, which holds for a header that is only repeated."""
    log = _log_above(table)
    lines = [line[:_LONGEST_LINE].lower() for line in log]
    last = lines[-1].strip() if lines and table.delimiter == ALIGNED else ""
    unknown = re.fullmatch(r"(\w[\w=.,+-]*|gemm benchmark)(:|:? ?\(.*\):?)", last)
    own = unknown[1] if unknown else ""
    title = title_in(last) or own or next(filter(None, map(title_in, reversed(lines))), "")
    script, flags = _command(lines, title, table.line)
    if before and not title and not script:
        return before
    if not title:
        return Caption(sheet.file_name[-_LONGEST_LINE:], False, script, flags, log)
    line = next(line for line in reversed(lines) if title in line)
    remark = re.sub(r"^\.(csv|log|txt)", "", line.partition(title)[2]).strip(' :,;\t"|*`=-')
    return Caption(title, True, script, flags, log, re.sub("[µμ]", "u", remark))


def _command(lines: list[str], title: str, header: int) -> tuple[str, dict[str, str]]:
    """The last one that can have printed this title."""
    commands: list[tuple[int, str, dict[str, str]]] = []
    for at, line in enumerate(lines):
        if ".py" in line and (found := _COMMAND.search(line)) and _prints(found[1], title):
            arguments = re.sub(r"[\"'`]", "", re.split(r"[|>;&#]", line[found.end() :])[0])
            flags = {column_name(flag): text or "true" for flag, text in _FLAG.findall(arguments)}
            commands.append((at, found[1], flags))
    if not commands:
        return "", {}
    at, script, flags = commands[-1]
    if any(other[0] == at - 1 and other[1:] != (script, flags) for other in commands):
        raise InputError(
            f"Several commands stand above the table at line {header}. Move each to its own table."
        )
    return script, flags


def _prints(script: str, title: str) -> bool:
    if not title or title.startswith("bench_"):
        return title in ("", script)
    return ("attention" in title) == (script in ("flash-attention", "bench_mha"))


def _log_above(table: Table) -> list[str]:
    lines: list[str] = []
    for line in map(bare, reversed(table.above[-_LINES_READ:])):
        if is_numbered(line):
            break
        if line.endswith("\\") and lines:
            lines[-1] = (line[:-1] + lines[-1])[:_LONGEST_LINE]
        elif line.strip('`~-=,;\t"| '):
            lines.append(line)
    return lines[::-1]


def title_in(line: str) -> str:
    """A known one, in a line in lower case. A sentence that only names a script has none."""
    if ".py" in line or len(line) > _LONGEST_LINE:
        return ""
    if old := _OLD_TITLE.search(line):
        return old[0]
    words = [word.strip(",.") for word in _WORD.findall(line) if word.strip(",.+=-")]
    word = next(filter(_STEM.search, words), "")
    is_marked = f"{word}:" in line or f"{word} (" in line
    is_title = len(words) == 1 or is_marked or word.count("-") > 2
    return re.sub(r"\.(csv|log|txt)$", "", word) if is_title else ""


def is_on(settings: dict[str, str], name: str) -> bool:
    return read_truth(settings.get(name, "false"), name)


def as_setting(text: str, name: str) -> str:
    """As a part of a variant."""
    if not re.fullmatch(r"[\w.]{1,40}", text, re.ASCII):
        raise InputError(f"{name} must be one word, not {text[:40]!r}.")
    return text.lower()
