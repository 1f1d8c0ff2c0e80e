"""Files at `s3://`, `hf://`, `https://` and other URLs, streamed through fsspec. Everything here blocks."""

import asyncio
import io
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, TypeVar

from streamflow.errors import ConfigError, MissingExtraError
from streamflow.flow.limiters import Backoff, with_retries
from streamflow.jobs.inputs.fields import ImageFolder
from streamflow.jobs.inputs.options import LINE_LIMIT
from streamflow.jobs.inputs.source import Source
from streamflow.jobs.rows import InputError

try:
    import fsspec
except ImportError:
    raise MissingExtraError("Reading from a URL", "remote") from None

T = TypeVar("T")

_REQUEST_BYTES = 4 * 2**20
_ATTEMPTS = 6
_BACKOFF = Backoff()
_FINAL = (InputError, FileNotFoundError, PermissionError, IsADirectoryError)
_VERSION_KEYS = ("size", "ETag", "etag", "blob_id", "generation")
# A password, and the query in which a signed URL has its secret.
_SECRET = re.compile(r"(?<=://)[^/@\s]*:[^/@\s]*@|\?\S*=\S*")


class Remote:
    """What one URL names: a file, a folder or a glob. Credentials come from where its library looks for them."""

    def __init__(self, url: str) -> None:
        self.name = _SECRET.sub("", url)
        self.may_match = not url.startswith(("http://", "https://"))  # the web has no folders, and a ? is no wildcard
        with _explained(self.name):
            # A cached file system would remember a folder as it once was.
            self._system, self.path = fsspec.core.url_to_fs(url, skip_instance_cache=True)

    def is_folder(self) -> bool:
        with _explained(self.name):
            return bool(self._system.isdir(self.path))

    def list(self, is_folder: bool) -> dict[str, int]:
        """The size of each file in the folder, or that the glob matches."""
        with _explained(self.name):
            found = (self._system.find if is_folder else self._system.glob)(self.path, detail=True)
        return {path: about["size"] or 0 for path, about in found.items() if about["type"] == "file"}

    def file(self, path: str, size: int) -> "RemoteFile":
        name = self.name if path == self.path else self._system.unstrip_protocol(path)
        return RemoteFile(self._system, path, name, size, ranged=self.may_match)


class RemoteFile:
    """A file that is read in ranges, or else in one request, which not every web server can split."""

    def __init__(self, system: Any, path: str, name: str, size: int, ranged: bool) -> None:
        self.name, self.size = name, size
        self._system, self._path, self._ranged = system, path, ranged

    @contextmanager
    def open(self, pause: Callable[[], None]) -> Iterator[Source]:
        with _explained(self.name):
            raw = _Resuming(self._system, self._path, self.name, self._ranged)
        with raw:
            images = _RemoteImages(self._system, posixpath.dirname(self._path), pause)
            yield _RemoteSource(raw, self.name, images, pause)


class _Resuming(io.RawIOBase):
    """Reads on from the same byte after a lost connection, unless the file has changed meanwhile."""

    def __init__(self, system: Any, path: str, name: str, ranged: bool) -> None:
        self._system, self._path, self._name, self._ranged = system, path, name, ranged
        self._file: IO[bytes] | None = None
        self._position = 0
        self._retrying = False
        self._version = self._look()
        self.size: int | None = self._version["size"]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._ranged

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self.size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        async def attempt() -> bytes:
            return self._read(len(buffer))

        with _explained(self._name):
            data = asyncio.run(with_retries(attempt, self._delay))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._hang_up()
        super().close()

    def check_unchanged(self) -> None:
        self._system.invalidate_cache()
        if self._look() != self._version:
            raise InputError(f"{self._name} changed while it was being read; run again once it is complete")

    def _look(self) -> dict[str, Any]:
        about = self._system.info(self._path)
        return {key: about.get(key) for key in _VERSION_KEYS}

    def _read(self, size: int) -> bytes:
        if self._file is None:
            self._file = self._connect()
        if not self._ranged:
            return self._file.read(size)
        size = max(0, min(size, (self.size or 0) - self._position))
        self._file.seek(self._position)
        if len(data := self._file.read(size)) != size:
            raise OSError(f"the server sent {len(data):,} bytes for {size:,}")
        return data

    def _connect(self) -> IO[bytes]:
        if self._retrying:
            self.check_unchanged()
        how = {"cache_type": "none"} if self._ranged else {"block_size": 0}
        file: IO[bytes] = self._system.open(self._path, "rb", **how)
        left = 0 if self._ranged else self._position
        while left and (passed := file.read(min(left, _REQUEST_BYTES))):
            left -= len(passed)
        return file

    def _delay(self, error: Exception, failures: int) -> float | None:
        self._hang_up()
        self._retrying = True
        return None if isinstance(error, _FINAL) or failures == _ATTEMPTS else _BACKOFF.delay(failures)

    def _hang_up(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):  # its connection may be broken
                file.close()


class _RemoteSource(Source):
    def __init__(self, raw: _Resuming, name: str, images: ImageFolder, pause: Callable[[], None]) -> None:
        super().__init__(io.BufferedReader(raw, _REQUEST_BYTES), name, raw.size, images, pause)
        self.seekable, self.read_size = raw.seekable(), _REQUEST_BYTES // 4
        self._raw = raw

    def finish(self) -> None:
        if self.position > _REQUEST_BYTES or self.rows is not None:  # it came in more than one request
            with _explained(self.name):
                self._raw.check_unchanged()


class _RemoteImages(ImageFolder):
    """The images of a remote file are beside it. It cannot name a file on this machine, or outside its folder."""

    def __init__(self, system: Any, folder: str, pause: Callable[[], None]) -> None:
        self._system, self._folder, self._pause = system, folder, pause

    def read(self, place: str) -> bytes:
        if posixpath.normpath(place).startswith(("/", "..")):
            raise ValueError(f"the image {place[:200]!r} is not in the folder of its remote file")
        self._pause()
        with _explained(place[:200]):
            path = f"{self._folder}/{posixpath.normpath(place)}"
            with suppress(FileNotFoundError), self._system.open(path, "rb") as file:
                return bytes(file.read(LINE_LIMIT))
        raise ValueError(f"there is no image file {place[:200]!r}")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    """Each storage library has errors of its own."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:
        raise ConfigError(f"{name} needs another package: {error}") from None
    except Exception as error:
        reason = "there is no such file, or no access to it" if isinstance(error, FileNotFoundError) else repr(error)
        raise InputError(f"{name} cannot be read: {_SECRET.sub('', reason)[:500]}") from None
