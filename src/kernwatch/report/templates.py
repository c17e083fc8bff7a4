"""The templates of the HTML files. They escape all text, and hide secrets in it."""

import base64
import io
import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from PIL import Image

from kernwatch.model.metric import count_of, format_noise, format_ratio, format_time
from kernwatch.secrecy import redact

_LONGEST_TEXT = 600
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count_of": count_of, "time": format_time, "ratio": format_ratio}
    environment.filters["noise"] = format_noise
    return environment.get_template(name)


def png_address(png: bytes) -> Markup:
    """With fewer colours it takes a third of the bytes."""
    image = Image.open(io.BytesIO(png)).convert("RGB")
    image.quantize(128, Image.Quantize.FASTOCTREE).save(small := io.BytesIO(), "png")
    return Markup(f"data:image/png;base64,{base64.b64encode(small.getvalue()).decode()}")


def _shown(value: Any) -> Any:
    if type(value) is not str:
        return value
    # The file may be printed to a terminal.
    text = _CONTROL.sub("\N{REPLACEMENT CHARACTER}", redact(value))
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
