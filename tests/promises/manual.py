"""The examples in the manual of the last release, which was packed with this:

git archive -9 -o tests/fixtures/recorded/manual-SHA.zip SHA README.md ':(glob)docs/**/*.md'
"""

import re
import shlex
import zipfile

from promises.recording import CHECKOUT, RECORDED

# What the examples are run on: IREE 3.9 and 3.11 on an H100, and a run to add to them.
TWO_RELEASES = [CHECKOUT / f"data/sample/h100-sxm-iree-{n}.jsonl.gz" for n in ("3.9.0", "3.11.0")]
LATER_RELEASE = CHECKOUT / "data/sample/h100-sxm-iree-3.13.0.jsonl.gz"
BASE, HEAD = "1a668193", "e4a3b040"
PROBLEM = "conv-1x56x56x512-1x1x256-s2p0-nchw-f16-f32"

with zipfile.ZipFile(RECORDED / "manual-c90b2d2.zip") as archive:
    PAGES = {name: archive.read(name).decode() for name in archive.namelist() if name[-1] != "/"}
_COMMANDS_PAGE = PAGES.pop("docs/commands.md")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.S | re.M)


def _command_lines():
    for page, text in PAGES.items():
        text = re.sub(r"\\\n\s*", "", text)
        text = re.sub(r"python3? collector/run\.py", "kernwatch collect", text)
        for name, value in re.findall(r'^(\w+)="(.*)"$', text, re.M):
            text = text.replace(f"${name}", value)
        code = "\n".join(re.findall(r"^```.*?^```|^    [^\n]*", text, re.S | re.M))
        yield from re.findall(r"^ *(?:\.venv/bin/)?kernwatch (.*)", code, re.M)
        yield from re.findall(r"`kernwatch ([^`]+)`", text)
        if page.endswith("collecting.md"):
            yield from (f"collect {flags}" for flags in re.findall(r"\| `(--[^`]+)`", text))


def _words(line):
    return tuple(shlex.split(line.partition(" > ")[0], comments=True))


# These name a command in a sentence, without what it needs.
_MENTIONS = {("import",), ("compare",), ("publish",), ("confirm",)}
EXAMPLES = sorted(set(map(_words, _command_lines())) - _MENTIONS)


def _commands():
    for command, arguments, text in re.findall(
        r"^Usage: kernwatch (.*?) \[OPTIONS\](.*?)\n(.*?)^```", _COMMANDS_PAGE, re.S | re.M
    ):
        options = re.findall(r"^  ((?:-\w, )?--[\w-]+)(?: (\S+))?", text, re.M)
        flags = {flag: value for names, value in options for flag in names.split(", ")}
        del flags["--help"]
        yield command, (arguments, flags)


# Each command's arguments as in its usage, and its flags with their placeholders.
REFERENCE = dict(_commands())
