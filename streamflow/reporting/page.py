"""One self-contained HTML page, and its charts as inline SVG.

Any string that is not `Html` is escaped, so text stays text. A chart is a captioned figure, or None if it is empty.
"""

import math
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from html import escape
from importlib.resources import files

from streamflow.reporting.histogram import Histogram

Cell = str | float | None
Table = tuple[list[str], list[list[Cell]]]
"""The titles of its columns, and its rows."""

Point = tuple[float, float]
Series = Mapping[str, Sequence[Point]]

_WIDTH, _HEIGHT = 520, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 54, 498, 30, 206
_LETTER, _LINE = 6.6, 12  # the size of text
_COLOURS = 6
_BINS = 48
_MOST_POINTS = 2000
_FINEST = 1e-9  # no axis tells smaller differences apart, so that its arithmetic never rounds to zero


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


class _Axis:
    """Maps values from `low` to `high`, widened to round ones, onto the positions from `start` to `end`."""

    def __init__(self, low: float, high: float, start: int, end: int, *, log: bool = False, whole: bool = False):
        self._start, self._end, self._log = start, end, log and low > _FINEST
        if self._log:
            powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)
            rounds = [n * 10.0**power for power in powers for n in ((1, 2, 5) if len(powers) < 5 else (1,))]
            first = max((tick for tick in rounds if tick <= low), default=low)
            last = min(tick for tick in rounds if tick >= high and tick > first)
            self.ticks = [tick for tick in rounds if first <= tick <= last]
        else:
            rough = max((high - low) or abs(high) or 1, _FINEST, _FINEST * abs(high)) / 5
            power = 10.0 ** math.floor(math.log10(rough))
            step = max(next(n * power for n in (1, 2, 5, 10) if n * power >= rough), whole)
            below = math.floor(low / step)
            self.ticks = [n * step for n in range(below, max(math.ceil(high / step), below + 1) + 1)]

    def __call__(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        share = math.log(value / low) / math.log(high / low) if self._log else (value - low) / (high - low)
        return self._start + share * (self._end - self._start)


def bars(title: str, values: Mapping[str, float]) -> Html | None:
    """A horizontal bar for each label, in the order given."""
    if not values:
        return None
    scale = 270 / (max(values.values()) or 1)
    marks = []
    for place, (label, value) in enumerate(values.items()):
        y, width = 10 + 26 * place, max(value * scale, 1)
        shown = label if len(label) <= 24 else label[:23] + "…"
        marks += [
            tag("text", shown, tag("title", label), x=168, y=y + 13, text_anchor="end"),
            tag("rect", x=176, y=y, width=width, height=18, rx=3),
            tag("text", number(value), x=182 + width, y=y + 13),
        ]
    return _figure(title, marks, height=14 + 26 * len(values))


def spread(title: str, values: Histogram, x_label: str, y_label: str = "rows") -> Html | None:
    """A histogram, with its median and p99 marked. Values that span orders of magnitude get a logarithmic axis."""
    if not values.count:
        return None
    buckets = values.buckets()
    log = values.min > _FINEST and values.max > 12 * values.percentile(50)
    whole = all(value == int(value) for value, _ in buckets)
    margin = whole and not log
    low = values.min - (margin and values.min != 0)
    x = _Axis(low, values.max + margin, _LEFT, _RIGHT, log=log, whole=whole)
    width, start = (_RIGHT - _LEFT) / _BINS, float(_LEFT)
    if margin:  # bins that held unequal numbers of integers would show a comb
        unit = x(1) - x(0)
        width, start = unit * math.ceil(width / unit), start - unit / 2
    bins: dict[int, list[tuple[float, int]]] = {}
    for value, count in buckets:
        bins.setdefault(int((min(x(value), _RIGHT - 1e-3) - start) / width), []).append((value, count))
    heights = {place: sum(count for _, count in held) for place, held in bins.items()}
    y = _Axis(0, max(heights.values()), _BOTTOM, _TOP, whole=True)
    marks = _frame(x, y, x_label + " (log scale)" * log, y_label)
    for place, count in heights.items():
        top = min(y(count), _BOTTOM - 1.5)
        hint = tag("title", f"{number(bins[place][0][0])} to {number(bins[place][-1][0])} {x_label}: {count:,}")
        left, right = max(start + place * width, _LEFT), start + (place + 1) * width - 1
        marks.append(tag("rect", hint, x=left, y=top, width=right - left, height=_BOTTOM - top))
    for percent, anchor in ((50, "end"), (99, "start")):
        at = x(values.percentile(percent))
        marks.append(tag("line", x1=at, x2=at, y1=_TOP - 4, y2=_BOTTOM, class_="mark"))
        marks.append(tag("text", f"p{percent}", x=at, y=_TOP - 7, text_anchor=anchor))
    return _figure(title, marks)


def lines(
    title: str,
    series: Series,
    x_label: str,
    y_label: str,
    *,
    labels: Mapping[Point, str] | None = None,
    limit: tuple[str, float] | None = None,
) -> Html | None:
    """A line through each series' points, in the order given. `limit` is a named level, drawn across the chart."""
    return _plot(title, series, x_label, y_label, joined=True, labels=labels, limit=limit)


def scatter(title: str, series: Series, x_label: str, y_label: str, *, span: Sequence[float] = ()) -> Html | None:
    """A dot for each point. A long series is thinned evenly to about 2,000. The x axis also covers `span`."""
    return _plot(title, series, x_label, y_label, joined=False, span=span)


def _plot(
    title: str,
    series: Series,
    x_label: str,
    y_label: str,
    *,
    joined: bool,
    span: Sequence[float] = (),
    labels: Mapping[Point, str] | None = None,
    limit: tuple[str, float] | None = None,
) -> Html | None:
    everything = [point for points in series.values() for point in points]
    if not everything:
        return None
    xs, ys = zip(*everything, strict=True)
    x = _Axis(min((*xs, *span)), max((*xs, *span)), _LEFT, _RIGHT)
    y = _Axis(min(0, *ys), max(*ys, limit[1] if limit else ys[0]), _BOTTOM, _TOP)
    marks, legend = _frame(x, y, x_label, y_label), []
    for place, (name, points) in enumerate(series.items()):
        colour = f"s{place % _COLOURS}"
        shown = points[:: 1 + len(points) // _MOST_POINTS]
        dots = [tag("circle", tag("title", f"{number(a)}, {number(b)}"), cx=x(a), cy=y(b), r=2.8) for a, b in shown]
        if joined:
            line = tag("polyline", points=" ".join(f"{x(a):.1f},{y(b):.1f}" for a, b in shown))
            marks.append(tag("g", line, *(dots if len(dots) <= _BINS else ()), class_=colour))
        else:
            marks.append(tag("g", *dots, class_=f"{colour} cloud"))
        if len(series) > 1:
            legend.append(tag("span", name, class_=colour))
    if limit:
        marks.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(limit[1]), y2=y(limit[1]), class_="mark"))
        marks.append(tag("text", f"{limit[0]}: {number(limit[1])} {y_label}", x=_LEFT + 4, y=y(limit[1]) - 5))
    marks += _labels([(x(a), y(b), text) for (a, b), text in (labels or {}).items()])
    return _figure(title, marks, legend)


def _labels(points: list[tuple[float, float, str]]) -> Iterator[Html]:
    """Each stands above its point, and moves up past any that it would cover."""
    taken: list[tuple[float, float, float]] = []
    for x, y, text in sorted(points, key=lambda point: -point[1]):
        half = len(text) * _LETTER / 2
        x, y = min(max(x, _LEFT + half), _WIDTH - half), y - 7
        while y > _LINE and any(abs(x - a) < half + other and abs(y - b) < _LINE for a, b, other in taken):
            y -= 2
        taken.append((x, y, half))
        yield tag("text", text, x=x, y=y, text_anchor="middle")


def _frame(x: _Axis, y: _Axis, x_label: str, y_label: str) -> list[Html]:
    marks = [
        tag("text", x_label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 8, text_anchor="middle"),
        tag("text", y_label, x=0, y=_TOP - 16),
    ]
    marks += [tag("text", _tick(tick), x=x(tick), y=_BOTTOM + 17, text_anchor="middle") for tick in x.ticks]
    for tick in y.ticks:
        marks.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(tick), y2=y(tick)))
        marks.append(tag("text", _tick(tick), x=_LEFT - 8, y=y(tick) + 4, text_anchor="end"))
    return marks


def _tick(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size and value % (size / 10) == 0:
            return number(value / size) + suffix
    return number(value)


def _figure(title: str, marks: list[Html], legend: Sequence[Html] = (), height: int = _HEIGHT) -> Html:
    drawing = tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title, *legend), drawing)
