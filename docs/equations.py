"""A hook for MkDocs: writes equations as MathML, which needs no script and no network."""

import html
import re
from typing import Any

from latex2mathml.converter import convert

_EQUATION = re.compile(r'<(span|div) class="arithmatex">(.*?)</\1>', re.DOTALL)


def on_page_content(page_html: str, **_: Any) -> str:
    def render(match: re.Match[str]) -> str:
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return _EQUATION.sub(render, page_html)
