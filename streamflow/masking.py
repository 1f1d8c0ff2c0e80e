"""Keeps secrets out of messages and data."""

import re
from typing import Any

MASK = "***"

# Shorter values, such as the "EMPTY" that local servers take as a key, would blank out ordinary words.
_SHORTEST_SECRET = 8
_ESCAPABLE = re.compile(r"[^A-Za-z0-9_.-]")
_URL_USER = re.compile(r"(?<=://)[^/\s@:]*:[^/\s@]*(?=@)|(?:(?<=http://)|(?<=https://))[^/\s@]+(?=@)")
_URL_KEY = re.compile(r"([?&](?:api[-_]?key|key|access[-_]?token|token|sig)=)[^&\s'\"]+", re.IGNORECASE)
_CREDENTIAL_NAME = re.compile(
    r"((api|access|private|subscription)[-_]?key|secret|password|authorization|cookie"
    r"|(access|auth|api|bearer|session|refresh)[-_]?token)$|^(key|token)$",
    re.IGNORECASE,
)
_PASSWORD_NAME = re.compile(r"passw|(secret|token)$", re.IGNORECASE)
_KEY_NAME = re.compile(r"(key|auth|authorization|cookie|credentials?)$", re.IGNORECASE)
_GENERATED = re.compile(r"[a-z0-9]{20}|(?=[a-z]*[0-9])(?=[0-9]*[a-z])[a-z0-9]{12}", re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]{1,15}|[A-Z]{1,15}|[0-9]{1,15}")


class _Secret:
    """A value to hide, also where a URL, JSON or HTML has escaped its punctuation."""

    is_ordinary = True

    def __init__(self, value: str) -> None:
        self.value = value
        self._longest_plain_part = max(_ESCAPABLE.split(value), key=len)
        # A stand-in key like "sk-local" is also the end of "task-local".
        self._start = "(?<![a-z]{2})" if re.fullmatch(r"sk(-[a-z]+)+", value) else ""

    def hide(self, text: str) -> str:
        if self._longest_plain_part not in text:  # far quicker than the pattern
            return text
        return re.sub(self._start + "".join(map(_spellings, self.value)), MASK, text)


def _is_ordinary(value: str, name: str) -> bool:
    """Whether a dataset may well contain it. The less its name says that it is secret, the more it must look so."""
    if _PASSWORD_NAME.search(name):  # "postgres"
        return bool(_WORD.fullmatch(value))
    if _KEY_NAME.search(name):  # "not-needed"
        is_words = all(map(_WORD.fullmatch, re.findall(r"[^\W_]{8,}", value)))
        return is_words and len(value) < 20 and not value.startswith("sk-")
    return not _GENERATED.search(value)  # "customer-support-dataset"


def _spellings(character: str) -> str:
    plain, code = re.escape(character), ord(character)
    if not _ESCAPABLE.match(character):
        return plain
    return rf"(?:\\{{0,3}}{plain}|(?i:%{code:02x}|\\{{1,2}}u{code:04x}|&#x{code:x};)|&#{code};)"


_secrets: list[_Secret] = []


def register_secret(value: str, name: str = "key") -> None:
    """Have `mask` hide `value` for the rest of the process, and `mask_secrets` too unless it reads as ordinary text.

    `name` is that of the header, variable or parameter that holds it.
    """
    global _secrets
    if len(value) < _SHORTEST_SECRET:
        return
    if (secret := next((each for each in _secrets if each.value == value), None)) is None:
        secret = _Secret(value)
        # Longest first, since one may contain another. The list is a new one, since a thread may be reading the old.
        _secrets = sorted([*_secrets, secret], key=lambda each: -len(each.value))
    secret.is_ordinary &= _is_ordinary(value, name)


def mask_secrets(text: str) -> str:
    """Return data, such as an answer or a tool's result, without the secrets that cannot be ordinary text."""
    for secret in _secrets:
        if not secret.is_ordinary:
            text = secret.hide(text)
    return text


def mask(text: str) -> str:
    """Return a message without any registered secret or the credentials of any URL."""
    for secret in _secrets:
        text = secret.hide(text)
    return _URL_KEY.sub(rf"\1{MASK}", _URL_USER.sub(MASK, text))


def mask_all(value: Any) -> Any:
    """Apply `mask` to every string in a JSON-like value, giving a copy."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, dict):
        return {key: mask_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [mask_all(item) for item in value]
    return value


def hide_credentials(value: Any, name: str = "") -> Any:
    """Like `mask_all`, but first registers as secret every string under a key such as `api_key` or `password`."""
    if isinstance(value, str) and _CREDENTIAL_NAME.search(name):
        register_secret(value, name)
        return MASK
    if isinstance(value, dict):
        return {key: hide_credentials(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_credentials(item, name) for item in value]
    return mask_all(value)
