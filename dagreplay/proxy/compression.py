"""Undoes a `Content-Encoding`, for the journal's copy of a body. The bytes that are forwarded stay as they came."""

import sys
import zlib
from collections.abc import Callable

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ANY_ZLIB_HEADER = 32 + zlib.MAX_WBITS


class DecompressionError(ValueError):
    """Says what is wrong, as the end of a sentence about the body."""


def decompressor(encoding: str | None, most_bytes: int) -> Callable[[bytes], bytes]:
    """A function from each piece of one body to its plain bytes."""
    name = (encoding or "identity").strip().lower()
    if name == "identity":
        return bytes
    step = _step(name, most_bytes + 1)

    def decompress(data: bytes) -> bytes:
        try:
            plain = step(data) if data else b""
        except (zlib.error, zstd.ZstdError, brotli.error, EOFError):
            raise DecompressionError(f"is not valid {name}") from None
        if len(plain) > most_bytes:
            raise DecompressionError(f"is over {most_bytes >> 20} MiB when decompressed")
        return plain

    return decompress


def _step(name: str, limit_bytes: int) -> Callable[[bytes], bytes]:
    if name in ("gzip", "x-gzip", "deflate"):
        inflater = zlib.decompressobj(_ANY_ZLIB_HEADER)
        return lambda data: inflater.decompress(data, limit_bytes)
    if name == "zstd":
        unpacker = zstd.ZstdDecompressor()
        return lambda data: unpacker.decompress(data, limit_bytes)
    if name == "br":
        decoder = brotli.Decompressor()
        return lambda data: bytes(decoder.process(data, output_buffer_limit=limit_bytes))
    raise DecompressionError(f"has the unknown encoding {name[:20]!r}")
