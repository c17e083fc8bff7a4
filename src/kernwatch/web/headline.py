"""A page's answer, and the buttons that copy it."""

from urllib.parse import quote

from kernwatch.web.markup import joined, link, muted, show, tag
from kernwatch.web.view import View


def headline(view: View, verdict: object, *context: object, markdown: str | None = None) -> None:
    """The page's answer, with buttons that copy its link and its summary. Pin before this."""
    view.has_headline = True
    pinned = view.here(**view.pins)
    buttons = [tag("button", "Copy link", data_link=pinned)]
    if markdown:
        # The browser swaps the configured address for the one by which it came.
        base = f"{view.settings.base_url}/"
        # Quoted, since Streamlit's sanitiser drops an attribute that looks like markup.
        text = quote(markdown)
        buttons.append(
            tag("button", "Copy Markdown", data_link=pinned, data_text=text, data_base=base)
        )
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
