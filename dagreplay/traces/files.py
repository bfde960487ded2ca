"""Opens a trace file and cuts it into JSON documents, within limits."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import attrs

from dagreplay.support.progress import Progress
from graphcore.errors import InputError

MAX_DOCUMENT_CHARS = 512 * 2**20
MAX_DECOMPRESSED_BYTES = 64 * 2**30
MAX_GZIP_RATIO = 700
_RATIO_APPLIES_FROM_BYTES = 16 * 2**20
_BUFFER_BYTES = 2**18
_GLANCE_BYTES = 2**12
_LINES_PER_PROGRESS = 4096
_GZIP_MAGIC = b"\x1f\x8b"
_BETWEEN_DOCUMENTS = re.compile(r"[\s,]*")

Document = tuple[int, str]
"""The line on which a JSON value starts, and its text."""


class DamagedFileError(InputError):
    """A file cannot be read to its end, or cut into documents."""


class _BoundedGzip(io.RawIOBase):
    def __init__(self, compressed: BinaryIO, name: str) -> None:
        self._compressed, self._name = compressed, name
        self._inflated = gzip.GzipFile(fileobj=compressed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        count = self._inflated.readinto1(buffer)
        size = self._inflated.tell()
        allowed = max(_RATIO_APPLIES_FROM_BYTES, MAX_GZIP_RATIO * self._compressed.tell())
        if size > min(allowed, MAX_DECOMPRESSED_BYTES):
            raise DamagedFileError(
                f"{self._name}: decompresses to over {MAX_GZIP_RATIO} times its size, or over "
                f"{MAX_DECOMPRESSED_BYTES >> 30} GiB. If it really is a trace, decompress it first."
            )
        return count


@attrs.frozen
class TraceFile:
    name: str
    """As the user knows it."""
    path: Path
    progress: Progress = lambda _: None
    """Hears how many of the file's bytes have been read."""

    def place(self, line: int) -> str:
        return f"{self.name}:{line}"

    @property
    def is_open_journal(self) -> bool:
        """Opening such a file other than through SQLite would drop this process's locks on it."""
        return Path(f"{self.path.resolve()}-wal").exists()

    @contextmanager
    def _open(self) -> Iterator[tuple[BinaryIO, BinaryIO]]:
        """The file as stored, and its content."""
        try:
            with self.path.open("rb") as stored:
                zipped = stored.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
                stored.seek(0)
                yield stored, io.BufferedReader(_BoundedGzip(stored, self.name)) if zipped else stored
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DamagedFileError(
                f"{self.name}: the gzip data is cut off or damaged ({error}). Copy it again."
            ) from None
        except OSError as error:
            raise DamagedFileError(f"{self.name}: cannot be read: {error.strerror}. Check the path.") from None

    def head(self, size: int) -> bytes:
        with self._open() as (_, content):
            return content.read(size)

    def lines(self) -> Iterator[str]:
        """Of a table. A byte that is not UTF-8 is spelt out, so a title in another encoding does no harm."""
        with self._open() as (stored, content):
            text = io.TextIOWrapper(content, encoding="utf-8-sig", errors="backslashreplace", newline="")
            for number, line in enumerate(iter(partial(text.readline, MAX_DOCUMENT_CHARS), ""), 1):
                if len(line) == MAX_DOCUMENT_CHARS:
                    raise self._too_long(number)
                yield line
                if not number % _LINES_PER_PROGRESS:
                    self.progress(stored.tell())

    def documents(self, *, glance: bool = False) -> Iterator[Document]:
        """One for each line of JSONL. Indented JSON, and an array of rows, are cut up likewise.

        `glance` reads little ahead, for a caller that wants only the first few.
        """
        with self._open() as (stored, content):
            # Bad bytes pass here so that the decoder can refuse them with their line.
            text = io.TextIOWrapper(content, encoding="utf-8-sig", errors="surrogateescape")
            text._CHUNK_SIZE = _GLANCE_BYTES if glance else _BUFFER_BYTES  # type: ignore[attr-defined]
            number, first = 0, True
            while line := text.readline(MAX_DOCUMENT_CHARS):
                number += 1
                if len(line) == MAX_DOCUMENT_CHARS:
                    raise self._too_long(number)
                if line.isspace():
                    continue
                if first and (line[:80].lstrip().startswith("[") or line[-80:].rstrip().endswith(("{", "[", ","))):
                    yield from self._spread_documents(line + text.read(MAX_DOCUMENT_CHARS), number)
                    break
                first = False
                yield number, line
                if not number % _LINES_PER_PROGRESS:
                    self.progress(stored.tell())
            self.progress(stored.tell())

    def _spread_documents(self, text: str, line: int) -> Iterator[Document]:
        if len(text) >= MAX_DOCUMENT_CHARS:
            raise self._too_long(line)
        text = text.strip()
        if text[0] == "{" and "\n{" not in text:  # One indented object, which needs no parsing here.
            yield line, text
            return
        if text[0] == "[":
            if text[-1] != "]":
                raise DamagedFileError(
                    f"{self.place(line)}: the array that opens here never closes. Is the file cut off?"
                )
            text = text[1:-1]
        decoder, first_line, start, end = json.JSONDecoder(), line, 0, 0
        while (gap := _BETWEEN_DOCUMENTS.match(text, end)) and gap.end() < len(text):
            line += text.count("\n", start, gap.end())
            start = gap.end()
            try:
                _, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                place = self.place(first_line + error.lineno - 1 if isinstance(error, json.JSONDecodeError) else line)
                cause = getattr(error, "msg", "nested too deeply, or a number too long")
                raise DamagedFileError(
                    f"{place}: not valid JSON ({cause}). Mend it, or export the trace again."
                ) from None
            yield line, text[start:end]

    def _too_long(self, line: int) -> DamagedFileError:
        return DamagedFileError(
            f"{self.place(line)}: one line or JSON value is over {MAX_DOCUMENT_CHARS >> 20} MiB. "
            "Write one request, or one Weka play, to a line."
        )
