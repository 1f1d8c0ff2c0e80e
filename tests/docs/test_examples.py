"""The manual's code and the example programs run in an empty folder, its commands parse and its links work."""

import ast
import asyncio
import re
import shlex
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from types import ModuleType

import pytest

from streamflow.cli.app import make_app

ROOT = Path(__file__).parents[2]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted(ROOT.glob("docs/cookbook/*.md"))]
PROGRAMS = [path for path in sorted(ROOT.glob("examples/*.py")) if "asyncio.run(" in path.read_text()]


def blocks():
    for page in PAGES:
        text = page.read_text()
        for found in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            line = text.count("\n", 0, found.start(1))
            yield pytest.param(page, "\n" * line + found[1], id=f"{page.name}:{line}")


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("page", "source"), list(blocks()))
def test_a_block_runs(page, source, monkeypatch):
    module = ModuleType("manual")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    running = eval(compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), vars(module))
    if running is not None:
        asyncio.run(running)


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.name)
def test_a_program_runs(program):
    done = subprocess.run([sys.executable, "-W", "error", f"examples/{program.name}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def leads_somewhere(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda path: path.name)
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_pages_and_examples_that_code_names_exist():
    code = "".join(path.read_text() for folder in ("streamflow", "examples") for path in (ROOT / folder).rglob("*.py"))
    links = re.findall(r"\b(?:docs|examples)/[\w/]+\.\w+(?:#[\w-]+)?", code)
    assert links and [link for link in links if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def commands():
    for page in PAGES:
        shell = "".join(re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text())).replace("\\\n", "")
        for number, line in enumerate(re.findall(r"(?m)^streamflow (.*)", shell)):
            words = takewhile(lambda word: word not in ("|", ">", "<", "&"), shlex.split(line, comments=True))
            yield pytest.param(list(words), id=f"{page.name}:{number}")


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_parses_and_runs_if_it_needs_only_the_examples(words):
    make_app(words).parse_args(words, exit_on_error=False)
    mocked = words[0] == "run" or any(word.startswith("mock:") for word in words)
    if mocked and words[0] in ("generate", "run") and "examples/prompts.jsonl" in words and "--mcp" not in words:
        assert subprocess.run([sys.executable, "-m", "streamflow", *words]).returncode == 0
