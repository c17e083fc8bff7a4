"""A document as one HTML file that may leave the network: it loads nothing and runs no script."""

from urllib.parse import urlsplit

from kernwatch.model.run import now
from kernwatch.report.document import Document
from kernwatch.report.templates import png_address, template

# A name does not show whether its host is private, so every other address is left out.
PUBLIC_HOSTS = ("github.com", "gitlab.com")


def offline_html(document: Document) -> str:
    return template("document.html").render(
        document=document, written=now(), is_public=_is_public, png_address=png_address
    )


def _is_public(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme == "https" and parts.netloc.lower() in PUBLIC_HOSTS
