"""A page's answer, and the buttons that copy it."""

from urllib.parse import quote

from kernwatch.history.as_of import AS_OF, AsOf
from kernwatch.report.links import page_url
from kernwatch.settings import Settings
from kernwatch.web.markup import joined, link, muted, show, tag
from kernwatch.web.view import View

# The pages that say whether a collector is overdue.
_BY_THE_CLOCK = ("", "alerts", "report")


def headline(
    view: View,
    verdict: object,
    *context: object,
    markdown: str | None = None,
    as_of: AsOf | None = None,
) -> None:
    """The page's answer, with buttons that copy its link and its summary. Pin before this."""
    view.has_headline = True
    if as_of is None:
        as_of = view.as_of.with_time(view.store) if view.page in _BY_THE_CLOCK else view.as_of
    pinned = view.here(**view.pins, **{AS_OF: str(as_of)})
    # With no address in the settings, the browser puts in the one by which it came.
    home, is_set = page_url("", {}, settings=view.settings), view.settings.base_url != Settings.url
    data = {"data_link": pinned, "data_home" if home and is_set else "data_default": home}
    buttons = [tag("button", "Copy link", **data)]
    if markdown:
        # Quoted, since Streamlit's sanitiser drops an attribute that looks like markup.
        buttons.append(tag("button", "Copy Markdown", **data, data_text=quote(markdown)))
    words = tag("div", tag("h1", verdict), tag("p", muted(joined(context))))
    show(tag("div", words, tag("div", *buttons), css="kw-head"))
    for key, (shown, *others) in view.defaults.items():
        links = (link(name, view.here(**{key: name})) for name in others)
        show(
            tag(
                "p",
                f"This is the {key} ",
                tag("b", shown),
                ". Switch to ",
                joined(links, ", "),
                ".",
            )
        )


def nothing_timed(view: View) -> None:
    """For the pages that need times, in a store or on a device that has only builds."""
    headline(view, "Nothing was timed here", "These runs only built their kernels, or failed.")
    show(
        link("See the runs", view.to("runs")),
        ", or each kernel's ",
        link("code statistics", view.to("kernel")),
        ".",
    )
