"""Makes the manual's pictures from real runs against the mock provider. It needs Chromium on PATH: `make pictures`."""

import asyncio
import io
import os
import pty
import random
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from streamflow import ChatPipeline, accept, get_model, inspect_dataset, reject, run_job
from streamflow.testing import MockProvider

PICTURES = Path(__file__).parents[2] / "docs/pictures"
STREAMFLOW = [sys.executable, "-m", "streamflow"]
TERMINAL_PAGE = """<meta charset="utf-8"><body style="margin: 18px; color: {foreground}; background: {background}">
<pre style="font: 15px/1.45 'DejaVu Sans Mono', monospace">{code}</pre>"""


def photograph(page: str, name: str, width: int, height: int) -> None:
    """Save the top of an HTML page as a PNG with a small palette."""
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or sys.exit("Chromium is not on PATH")
    flags = ["--headless", "--hide-scrollbars", "--disable-lcd-text", "--host-resolver-rules=MAP * ~NOTFOUND"]
    # Part of the window's height is not the page's, so ask for more and crop.
    flags += [f"--window-size={width},{height + 200}", "--user-data-dir=profile", "--screenshot=shot.png"]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")  # Chromium's sandbox refuses to run as root
    subprocess.run([browser, *flags, Path(page).absolute().as_uri()], check=True, capture_output=True)
    with Image.open("shot.png") as shot:
        picture = shot.convert("RGB").crop((0, 0, width, height))
    picture.quantize(128, Image.Quantize.FASTOCTREE).save(PICTURES / f"{name}.png", optimize=True)


def run_on_terminal(arguments: list[str]) -> str:
    """All that a command writes to a terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "100"}
    written = bytearray()
    with subprocess.Popen([*STREAMFLOW, *arguments], stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        try:
            while chunk := os.read(ours, 65536):
                written += chunk
        except OSError:  # how Linux reports that the other end has closed
            pass
    os.close(ours)
    return written.decode()


async def display() -> None:
    Path("prompts.txt").write_text("".join(f"Answer ticket {number}.\n" for number in range(6000)))
    Path("checks.py").write_text("def sampled(record):\n    return len(set(record.answer[:40])) > 13\n")
    command = "generate prompts.txt -o replies.jsonl --config job.toml"
    async with MockProvider(latency=1, latency_sigma=0.4, slots=200, answer_tokens=150, fault_rate=0.01) as mock:
        Path("job.toml").write_text(
            f'model = "random"\nbase-url = "{mock.url}"\nprice = "0.15,0.6"\nvalidators = "checks.py"\n'
        )
        written = await asyncio.to_thread(run_on_terminal, command.split())
    # Each redraw erases the lines of the one before.
    frames = [frame for frame in re.split(r"\r\x1b\[2K(?:\x1b\[1A\x1b\[2K)*", written) if " left" in frame]
    console = Console(record=True, width=100, file=io.StringIO())
    console.print(Text(f"$ streamflow {command}"), Text.from_ansi(frames[len(frames) // 2].replace("\r", "")), sep="\n")
    console.save_html("display.html", theme=MONOKAI, code_format=TERMINAL_PAGE, inline_styles=True)
    photograph("display.html", "display", 760, 148)


async def inspect_report() -> None:
    def marked(record):
        draw = random.Random(record.answer)
        score = draw.choices(range(1, 6), weights=[1, 2, 4, 7, 4])[0]
        return accept(score=score) if score > 2 else reject(["off topic", "promises a refund"][score - 1])

    products, faults = (
        ["kettle", "teapot", "toaster"],
        ["leaks", "came with no lid", "has a crack", "is two weeks late"],
    )
    prompts = [f"Order {order}: my {products[order % 3]} {faults[order % 4]}. What can you do?" for order in range(500)]
    async with MockProvider(latency=0.3, latency_sigma=0.5) as mock:
        pipeline = ChatPipeline(get_model("random", base_url=mock.url, price=(0.15, 0.6)), parameters={"seed": 0})
        await run_job(prompts, "tickets.jsonl", pipeline, samples=4, validators=[marked])
    await inspect_dataset("tickets.jsonl", html="inspect.html")
    photograph("inspect.html", "inspect", 1160, 1230)


async def bench_report() -> None:
    async with MockProvider(latency=0.1, latency_sigma=0.25, token_rate=100, answer_tokens=32, slots=16) as mock:
        command = f"bench --model mock --base-url {mock.url} --concurrency 4,8,16,32 --duration 5"
        command += " --max-tokens 32 --slo ttft_p90=300ms --html bench.html"
        await asyncio.to_thread(run_on_terminal, command.split())
    photograph("bench.html", "bench", 1160, 1220)


if __name__ == "__main__":
    PICTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for make in (display, inspect_report, bench_report):
            asyncio.run(make())
