"""Keeps secrets out of messages and data."""

import json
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
_COUNTING = re.compile(r"(?<![0-9])(0?123(4(5(6(7(8(90?)?)?)?)?)?)?|0{3,}|1{3,})$")  # as in "test1234"
_SAYS_IT_IS_NO_KEY = re.compile(
    r"(sk|none|not|no|key|api|required|needed|dummy|empty|fake|placeholder|unused|your|here|x|[-_])++", re.IGNORECASE
)
# Words that can be spoken, with sizes and versions among them, as in "llama31instruct70b".
_NAME = re.compile(
    r"((?=[a-z]{4})(?![a-f]+[0-9])([^\Waeiouy0-9_]{0,4}[aeiouy]{1,2}){1,5}[a-z]{0,3}[0-9]{1,4}[a-z]?){1,3}"
)
_OPENING = 4  # a stream is held back once it has shown this many characters of a secret


class _Secret:
    """A value to hide, also where a URL, JSON or HTML has escaped its punctuation."""

    is_ordinary = True

    def __init__(self, value: str) -> None:
        self.value, self.opening = value, value[:_OPENING]
        self.plain_part = max(_ESCAPABLE.split(value), key=len)
        self.trace = self.plain_part.encode()
        """Bytes that every spelling of it holds."""
        # A stand-in key like "sk-local" is also the end of "task-local".
        self._start = "(?<![a-z]{2})" if re.fullmatch(r"sk(-[a-z]+)+", value) else ""

    def hide(self, text: str) -> str:
        if self.plain_part not in text:  # far quicker than the pattern
            return text
        return re.sub(self._start + "".join(map(_spellings, self.value)), MASK, text)


def _is_ordinary(value: str, name: str) -> bool:
    """Whether a dataset may well contain it. The less its name says that it is secret, the more it must look so."""
    if _PASSWORD_NAME.search(name):  # "postgres"
        return bool(_WORD.fullmatch(value))
    if _KEY_NAME.search(name):  # "not-needed"
        stem = _COUNTING.sub("", value)
        is_words = all(map(_WORD.fullmatch, re.findall(r"[^\W_]{8,}", stem)))
        return bool(_SAYS_IT_IS_NO_KEY.fullmatch(stem)) or (is_words and len(value) < 20 and value[:3] != "sk-")
    # "customer-support-dataset"
    return all(_NAME.fullmatch(run) for run in re.findall(r"[^\W_]+", value) if _GENERATED.search(run))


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


def forget_secret(value: str) -> None:
    """Stop hiding a key that has long been replaced."""
    global _secrets
    _secrets = [each for each in _secrets if each.value != value]


def has_secrets() -> bool:
    return bool(_secrets)


def mask_secrets(text: str) -> str:
    """Return data, such as an answer or a tool's result, without the secrets that cannot be ordinary text."""
    for secret in _secrets:
        if not secret.is_ordinary:
            text = secret.hide(text)
    return text


def mask_json(data: bytes) -> bytes:
    """Apply `mask_secrets` to every string in encoded JSON. If it holds no secret, the result is `data` itself."""
    for secret in _secrets:
        if not secret.is_ordinary and secret.trace in data:
            masked = _mask_strings(value := json.loads(data))
            return data if masked == value else json.dumps(masked, ensure_ascii=False, separators=(",", ":")).encode()
    return data


def _mask_strings(value: Any) -> Any:
    if isinstance(value, dict):
        return {mask_secrets(key): _mask_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_mask_strings, value)]
    return mask_secrets(value) if isinstance(value, str) else value


class StreamMask:
    """`mask_secrets` for text that arrives in pieces. It holds back only what may be the start of a secret."""

    __slots__ = ("_held", "_shown")

    def __init__(self) -> None:
        self._shown = ""  # the last few characters that were let through
        self._held = ""

    def feed(self, piece: str) -> str:
        """The text that can be shown now."""
        text = self._shown + self._held + piece
        for secret in _secrets:
            if not secret.is_ordinary and (secret.opening in text or secret.plain_part in text):
                return self._feed_suspect(mask_secrets(text))
        piece, self._shown, self._held = self._held + piece, text[1 - _OPENING :], ""
        return piece

    def _feed_suspect(self, text: str) -> str:
        end = len(text)
        for secret in _secrets:
            if not secret.is_ordinary and (start := text.find(secret.opening)) >= 0:
                while start >= 0 and not secret.value.startswith(text[start:]):
                    start = text.find(secret.opening, start + 1)
                end = end if start < 0 else min(end, start)
        shown = len(self._shown) if text.startswith(self._shown) else text.index(MASK)
        end = max(end, shown)
        self._shown, self._held = text[max(0, end - _OPENING + 1) : end], text[end:]
        return text[shown:end]

    def flush(self) -> str:
        """What is still held when the stream ends."""
        held, self._held = self._held, ""
        return held


def mask(text: str) -> str:
    """Return a message without any registered secret or the credentials of any URL."""
    for secret in _secrets:
        text = secret.hide(text)
    if "://" in text and "@" in text:  # far quicker to look for than the pattern
        text = _URL_USER.sub(MASK, text)
    return _URL_KEY.sub(rf"\1{MASK}", text) if "=" in text else text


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
