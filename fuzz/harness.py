"""What the fuzzers share. Run one as `python -m fuzz.NAME -max_total_time=30`; it needs `pip install atheris`.

JSON is decoded in C, where atheris sees no coverage. So the fuzzer's bytes are not the input itself: they choose how
to damage a sound one.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import atheris

Choices = atheris.FuzzedDataProvider
T = TypeVar("T")

_ODD = (None, True, 0, 1, -1, 0.5, 10**400, "", "x", "nan", "inf", "-1", "\ud800", [], [None], [[]], {}, {"a": 1})


def run(check: Callable[[Choices], None]) -> None:
    """Call `check` until the time is up or it raises. The input that made it raise is saved in the temporary folder."""
    flags = [f"-artifact_prefix={tempfile.gettempdir()}/", "-max_len=512", "-len_control=0", "-timeout=10"]
    atheris.Setup([sys.argv[0], *flags, *sys.argv[1:]], lambda data: check(Choices(data)))
    atheris.Fuzz()


def pick(choices: Choices, options: Sequence[T]) -> T:
    return options[choices.ConsumeIntInRange(0, len(options) - 1)]


def several(choices: Choices, options: Sequence[T], most: int) -> list[T]:
    return [pick(choices, options) for _ in range(choices.ConsumeIntInRange(0, most))]


def split(choices: Choices, whole: Any) -> list[Any]:
    """Text or bytes in pieces, none of them empty."""
    cuts = {choices.ConsumeIntInRange(0, len(whole)) for _ in range(choices.ConsumeIntInRange(0, 8))}
    step = pick(choices, (1000, 1, 3, 50))
    starts = sorted((cuts | set(range(0, len(whole), step))) - {len(whole)})
    return [whole[start:end] for start, end in zip(starts, [*starts[1:], len(whole)], strict=False)]


def damaged(choices: Choices, value: Any) -> Any:
    """A copy of a JSON value, with one part of it left out or replaced."""
    if not (value and isinstance(value, dict | list)) or choices.ConsumeIntInRange(0, 7) == 7:
        return pick(choices, _ODD)
    changed = value.copy()
    key = pick(choices, list(value) if isinstance(value, dict) else range(len(value)))
    if choices.ConsumeIntInRange(0, 7) == 7:
        del changed[key]
    else:
        changed[key] = damaged(choices, value[key])
    return changed
