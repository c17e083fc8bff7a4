"""The link to a repository's new-issue form, filled in with an alert."""

from urllib.parse import quote, urlencode

import pandas as pd

from kernwatch.model.alert import Alert
from kernwatch.report.links import is_gitlab, repository_url
from kernwatch.report.markdown import issue_markdown

# GitHub takes 8,191 bytes. For someone who must log in first, it encodes the address again.
MAX_ISSUE_URL = 8_000
_MAX_TITLE = 200
# How many suspects, kernels and sentences to try, until the address fits.
_SIZES = ((10, 5, 4), (6, 3, 2), (3, 2, 1), (1, 1, 0), (0, 0, 0))
OF_THE_CODE = ("failure", "regression", "codegen")


def issue_url(alert: Alert, kernels: pd.DataFrame) -> str | None:
    """`kernels` are its rows of `alert_kernels`. None if it is no bug of a known repository."""
    # A bare name such as `iree` is also the default, so it does not show whose commits these are.
    home = repository_url(alert.project * ("/" in alert.project), alert.repository)
    if not home or alert.kind not in OF_THE_CODE:
        return None
    path, keys = "issues/new", ("title", "body")
    if is_gitlab(home):
        path, keys = "-/issues/new", ("issue[title]", "issue[description]")
    title = "".join(filter(str.isprintable, alert.title))[:_MAX_TITLE]
    # A title is not Markdown, but GitHub finds mentions and references in it.
    title = title.replace("@", "@\N{ZERO WIDTH SPACE}").replace("#", "#\N{ZERO WIDTH SPACE}")
    for size in _SIZES:
        texts = title, issue_markdown(alert, kernels, *size)
        url = f"{home}/{path}?{urlencode(dict(zip(keys, texts, strict=True)))}"
        if len(quote(url, safe="")) <= MAX_ISSUE_URL:
            return url
    return f"{home}/{path}?{urlencode({keys[0]: title})}"
