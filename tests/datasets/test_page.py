import os
import re
import subprocess
from xml.etree.ElementTree import fromstring

import pytest

from streamflow.datasets import inspect_dataset
from streamflow.reporting.histogram import Histogram
from streamflow.reporting.page import bars, lines, number, scatter, spread
from tests.datasets.samples import PLAIN, assistant, user, write

MARKUP = '"></div></script><img src=x onerror="document.title=1"><script>document.title=2</script>'


@pytest.mark.parametrize("values", [[0], [5, 5], [1, 2, 3], [1e-4, 2e-4, 7.5], [-3, 1e9], [1, 2, 10**7]])
def test_charts_stay_within_their_frames_and_labels_stay_text(values):
    series = {MARKUP: [(value, value) for value in values], "empty": []}
    charts = [
        bars(MARKUP, {f"{MARKUP}{n}": value for n, value in enumerate(values)}),
        spread(MARKUP, Histogram(values), MARKUP),
        lines(MARKUP, series, MARKUP, MARKUP),
        scatter(MARKUP, series, MARKUP, MARKUP),
    ]
    for figure in map(fromstring, charts):
        assert figure.find("figcaption").text == MARKUP
        places = [float(mark.get("x") or mark.get("cx")) for mark in figure.iter() if mark.tag in ("rect", "circle")]
        assert places and all(0 <= place <= 520 for place in places)


def test_numbers():
    assert [number(n) for n in (None, 0, 1234567, 12.34, 99.97, 0.00012)] == [
        "-",
        "0",
        "1,234,567",
        "12.3",
        "100",
        "0.00012",
    ]


@pytest.mark.full
async def test_in_a_browser_text_stays_text_and_search_filters(tmp_path):
    marked = {"messages": [user(MARKUP), assistant("Zebra")], "metadata": {"model": MARKUP, "duration_ms": 3}}
    await inspect_dataset(write(tmp_path / "d.jsonl", [PLAIN, marked]), html=(path := tmp_path / "d.html"))
    path.write_text(path.read_text().replace("<input ", '<input value="zebra" '))
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, path.as_uri()], capture_output=True, text=True, check=True).stdout
    assert "<title>d.jsonl</title>" in dom
    assert ("<img" in dom, dom.count("<script"), "&lt;img src=x" in dom) == (False, 1, True)
    assert "<output>1 of 2</output>" in dom
    assert re.findall("<details[^>]*>", dom) == ['<details hidden="">', "<details>"]
