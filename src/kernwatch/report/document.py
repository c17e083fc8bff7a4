"""A report as plain data, which the terminal, Markdown, an HTML file and a page each draw."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

from kernwatch.history.as_of import AsOf
from kernwatch.model.metric import format_ratio
from kernwatch.report.links import narrowed, pinned
from kernwatch.report.markdown import inert


class Words(NamedTuple):
    """Text that is never read as markup."""

    text: str
    # Where it leads: to a view of the dashboard, as `links.page_path` has it, or elsewhere.
    page: str = ""
    url: str = ""
    # `slower`, `faster`, `muted` or `code`.
    style: str = ""


Line = Sequence[Words]


@dataclass(frozen=True)
class Section:
    heading: str
    lines: Sequence[Line] = ()
    # Each row's cells by heading. `>` before a heading marks numbers, and `<` marks prose.
    rows: Sequence[Mapping[str, Words]] = ()
    # Such as how many rows were left out.
    closing: str = ""
    # A PNG, which only an HTML file shows.
    picture: bytes = b""

    @property
    def columns(self) -> list[str]:
        """Those that have any text."""
        headings = self.rows[0] if self.rows else ()
        return [name for name in headings if any(row[name].text for row in self.rows)]


@dataclass(frozen=True)
class Document:
    # The answer in one sentence, and what it is about.
    title: str
    subject: str
    # `bad`, `good` or `unknown`.
    mood: str
    sections: Sequence[Section]
    # What its links are pinned to, where they leave the dashboard.
    as_of: AsOf | None = None


def plain_lines(*sentences: str | None, style: str = "") -> list[Line]:
    return [[Words(sentence, style=style)] for sentence in sentences if sentence]


def cells_of(row: Mapping[str, object]) -> dict[str, Words]:
    return {
        name: own if isinstance(own, Words) else Words(str(own or "")) for name, own in row.items()
    }


def note_words(note: str | None, link: str | None) -> Words:
    """Of a decision."""
    return Words(note or "linked issue" * bool(link), url=link or "")


def change_words(ratio: float | None, *, is_clear: bool = True) -> Words:
    """A change that is not clear gets no sign and no colour."""
    if ratio is None:
        return Words("")
    if (text := format_ratio(ratio)) == format_ratio(1) or not is_clear:
        return Words(text)
    return Words(f"▲ {text}", style="slower") if ratio > 1 else Words(f"▼ {text}", style="faster")


def document_markdown(document: Document, dashboard: str) -> str:
    """`dashboard` is how links to pages start. With none, they are text."""

    def shown(words: Words) -> str:
        page = words.page and narrowed(words.page, pinned(document.as_of))
        url = words.url or (dashboard and page and dashboard + page)
        text = inert(words.text)
        return f"[{text}]({quote(url, safe=':/?&=%+#')})" if url and text else text

    def blocks(section: Section) -> Iterator[str]:
        yield f"#### {inert(section.heading)}" if section.heading else ""
        yield from (" ".join(map(shown, line)) for line in section.lines)
        if columns := section.columns:
            table = [[inert(name.lstrip("<>")) for name in columns]]
            table += [["--:" if name.startswith(">") else "---" for name in columns]]
            table += [[shown(row[name]) for name in columns] for row in section.rows]
            yield "\n".join(f"| {' | '.join(row)} |" for row in table)
        yield inert(section.closing)

    parts = [f"### {inert(document.title)}", inert(document.subject)]
    parts += [block for section in document.sections for block in blocks(section)]
    return "\n\n".join(filter(None, parts)) + "\n"
