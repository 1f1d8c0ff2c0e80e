"""One self-contained HTML page. Any string that is not `Html` is escaped, so text stays text."""

import math
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from hashlib import sha256
from html import escape
from importlib.resources import files

Cell = str | float | None
Table = tuple[list[str], list[list[Cell]]]
"""The titles of its columns, and its rows."""


class Html(str):
    """Markup that `tag` made."""

    __slots__ = ()


def tag(name: str, /, *children: str | None, **attributes: str | float) -> Html:
    """An element. `class_` stands for `class`, and `aria_label` for `aria-label`. A child that is None is left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(value) if isinstance(value, str) else round(value, 1)}"'
        for key, value in attributes.items()
    )
    if name == "input":
        return Html(f"<input{written}>")
    inner = "".join(child if isinstance(child, Html) else escape(child or "", quote=False) for child in children)
    return Html(f"<{name}{written}>{inner}</{name}>")


def page(title: str, subtitle: str, *sections: Html | None) -> str:
    """The whole document. Its policy lets it fetch nothing, and run no script but its own."""
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    policy = f"default-src 'none'; base-uri 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    head = Html(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    )
    header = tag("header", tag("h1", title), tag("p", subtitle))
    body = tag("body", tag("main", header, *sections), tag("script", Html(script)))
    document = tag("html", tag("head", head, tag("title", title), tag("style", Html(style))), body, lang="en")
    return f"<!doctype html>\n{document}\n"


def _digest(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"


def section(heading: str, *children: Html | None) -> Html | None:
    """A headed part of the page, or None if it would be empty."""
    return tag("section", tag("h2", heading), *children) if any(children) else None


def tiles(figures: Mapping[str, str]) -> Html:
    """Headline figures, by label."""
    return tag("dl", *(tag("div", tag("dt", k), tag("dd", v)) for k, v in figures.items()), class_="tiles")


def grid(*figures: Html | None) -> Html | None:
    """Charts side by side, or None if there are none."""
    return tag("div", *figures, class_="grid") if any(figures) else None


def table(columns: Sequence[str], rows: Sequence[Sequence[Cell]]) -> Html | None:
    """A table, in which numbers are written by `number` and set to the right; None if it has no rows."""
    if not rows:
        return None
    kinds = ["text" if any(isinstance(row[i], str) for row in rows) else "number" for i in range(len(columns))]

    def line(name: str, cells: Sequence[Cell]) -> Html:
        texts = (cell if isinstance(cell, str) else number(cell) for cell in cells)
        return tag("tr", *(tag(name, text, class_=kind) for text, kind in zip(texts, kinds, strict=True)))

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", columns)), body), class_="card")


def searchable(items: Iterable[Html], hint: str) -> Html:
    """`items` under a box that shows only those with all of the words typed."""
    box = tag("input", type="search", placeholder=hint, aria_label=hint)
    return tag("div", tag("label", box, tag("output")), tag("div", *items, class_="items"), class_="searchable")


def number(value: float | None) -> str:
    """A number for people: its thousands parted, and three significant digits if it is small."""
    if value is None:
        return "-"
    if abs(value) >= 100 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}".rstrip("0").rstrip(".")
