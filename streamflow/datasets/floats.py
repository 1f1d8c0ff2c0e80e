"""Spelling numbers so that Hugging Face `datasets` loads them exactly. No I/O.

That library holds messages of unlike shapes as JSON text. It first writes them again with ten decimals, which turns
1e-12 into 0, unless they are JSON text already. And it reads them with pandas' quick parser, which multiplies the
digits by an inexact power of ten, so that 0.7 becomes 0.7000000000000001. The same number as 70e-2 or 0.07e1 meets
other roundings, and one such spelling nearly always comes out right. Any exact parser reads them all alike.
"""

from decimal import Decimal
from typing import Any

from msgspec import Raw

_DECIMALS_WRITTEN, _DECIMALS_READ = 10, 15
_LARGEST_PLAIN = 1e15
_INTEGERS = range(-(2**63), 2**63)
_SHIFTS = sorted(range(-14, 18), key=abs)


class Respeller:
    """Goes through JSON values, and notes what their numbers need."""

    def __init__(self) -> None:
        self.needed = False
        """Whether a float would be altered, if written as usual."""
        self.inexact = False
        """Whether one is altered in every spelling."""

    def __call__(self, value: Any) -> Any:
        """A copy of `value` with its floats spelled out. Raises `OverflowError` for an integer that cannot load."""
        if type(value) is dict:
            return {name: self(each) for name, each in value.items()}
        if type(value) is list:
            return [self(each) for each in value]
        if type(value) is int and value not in _INTEGERS:
            raise OverflowError
        return self._float(value) if type(value) is float else value

    def _float(self, value: float) -> float | Raw:
        usual = repr(value)
        short = "e" not in usual and len(usual.partition(".")[2]) <= _DECIMALS_WRITTEN and abs(value) < _LARGEST_PLAIN
        if short and _as_loaded(usual) == value:
            return value
        self.needed = True
        number = Decimal(usual)
        for shift in _SHIFTS:
            power = number.adjusted() - shift
            spelling = f"{number.scaleb(-power):f}e{power}"
            if abs(power) <= 308 and _as_loaded(spelling) == value:
                return Raw(spelling)
        self.inexact = True
        return value


def _as_loaded(spelling: str) -> float:
    digits, _, power = spelling.removeprefix("-").partition("e")
    whole, _, decimals = digits.partition(".")
    decimals = decimals[:_DECIMALS_READ]
    size = (int(whole) + int(decimals or 0) * float(f"1e-{len(decimals)}")) * 10.0 ** int(power or 0)
    return -size if spelling.startswith("-") else size
