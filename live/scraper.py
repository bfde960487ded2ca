"""Reads servers' /metrics pages during a run. It has a process of its own: a thread would hold up the timing loop."""

import asyncio
import os
import random
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter_ns

import attrs
import msgspec

from live.address import Address
from live.connections import Connections
from live.messages import Ready, receive, send
from live.options import LiveOptions
from live.runtime import run_loop, run_on_this_thread, start_helper_process
from live.server_load import LoadSample, load_in
from live.server_pages import metrics_address, page_url, read_page
from live.transport import request_headers

_PAGE_TIMEOUT_S = 3
_LAST_READING_S = 1


@attrs.frozen
class Page:
    address: Address
    headers: Mapping[str, str] = attrs.field(repr=False)
    insecure: bool

    async def read(self, number: int) -> list[LoadSample]:
        url = self.address.base
        # A connection of its own each time: some servers give every open socket a thread.
        async with Connections(url, insecure=self.insecure, headers=self.headers) as connections:
            text = await read_page(connections, url, _PAGE_TIMEOUT_S)
        return load_in(text, number, perf_counter_ns())


def metrics_pages(options: LiveOptions) -> list[Page]:
    """The API key and the headers go only to the servers that they were given for."""
    servers = [Address.parse(url) for url in options.urls]
    addresses = [metrics_address(url) for url in options.metrics_urls] or [
        attrs.evolve(server, base=page_url(server, "/metrics")) for server in servers
    ]

    def headers(address: Address) -> dict[str, str]:
        own = next((server for server in servers if server.base.origin() == address.base.origin()), None)
        shared = request_headers(own, options) if own else {"accept-encoding": "identity"}
        return shared | ({"authorization": address.login} if address.login else {})

    distinct = {address.base: address for address in addresses if options.scrape_s}.values()
    return [Page(address, headers(address), options.insecure) for address in distinct]


def readable(pages: Sequence[Page]) -> list[Page]:
    async def read_all() -> list[list[LoadSample]]:
        return await asyncio.gather(*(page.read(0) for page in pages))

    return [page for page, samples in zip(pages, run_loop(read_all()), strict=True) if samples]


@contextmanager
def scraping(pages: Sequence[Page], gap_s: float, path: Path) -> Iterator[None]:
    """Appends samples to `path`: one before the block begins, more as it goes, and one after it ends."""
    with start_helper_process("live.scraper") as process:
        assert process.stdin
        assert process.stdout
        try:
            with suppress(OSError):  # A scraper that has died costs the run nothing but its samples.
                send(process.stdin, (pages, gap_s, path.absolute()))
            next(receive(process.stdout), None)
            yield
        finally:
            with suppress(OSError, subprocess.TimeoutExpired):
                process.stdin.close()
                process.wait(_LAST_READING_S)
            process.kill()


async def _scrape(pages: Sequence[Page], gap_s: float, path: Path) -> None:
    async def take(number: int) -> None:
        lines = msgspec.json.Encoder().encode_lines(await pages[number].read(number))
        with suppress(OSError), path.open("ab") as file:
            file.write(lines)

    async def follow(number: int) -> None:
        while not over.done():
            # At uneven gaps, so that the readings do not fall in step with a regular load.
            await asyncio.wait([over], timeout=gap_s * random.uniform(0.5, 1.5))
            await take(number)

    over = asyncio.create_task(asyncio.to_thread(sys.stdin.buffer.read))  # It ends with the run, even a killed one.
    await asyncio.gather(*map(take, range(len(pages))))
    send(sys.stdout.buffer, Ready())
    await asyncio.gather(*map(follow, range(len(pages))))


def main() -> None:
    if isinstance(order := next(receive(sys.stdin.buffer), None), tuple):
        with suppress(BrokenPipeError):
            run_on_this_thread(_scrape(*order))
    os._exit(0)


if __name__ == "__main__":
    main()
