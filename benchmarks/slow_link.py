"""A TCP relay on 127.0.0.1 that acts like a long network path. It prints its port, and stops on SIGTERM.

Bytes and closes take half the round trip each way. A new connection carries nothing for a whole round
trip, which stands for TCP's handshake.
"""

import argparse
import asyncio
import time
from contextlib import suppress

_POLL_WITHIN_S = 0.002  # Loop timers are off by a millisecond, which would blur what is being measured.


async def _carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter, delay_s: float, open_at_s: float) -> None:
    in_transit: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

    async def deliver() -> None:
        while True:
            due_s, data = await in_transit.get()
            while (left_s := due_s - time.monotonic()) > 0:
                await asyncio.sleep(max(0, left_s - _POLL_WITHIN_S))
            if not data or sink.is_closing():
                sink.close()
                return
            sink.write(data)

    delivery = asyncio.create_task(deliver())
    with suppress(OSError):
        while data := await source.read(2**16):
            in_transit.put_nowait((max(time.monotonic(), open_at_s) + delay_s, data))
    in_transit.put_nowait((time.monotonic() + delay_s, b""))
    await delivery


async def _serve(target_port: int, round_trip_s: float, max_seconds: float) -> None:
    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        open_at_s = time.monotonic() + round_trip_s
        await asyncio.sleep(round_trip_s)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", target_port)
        await asyncio.gather(
            _carry(from_client, to_server, round_trip_s / 2, open_at_s),
            _carry(from_server, to_client, round_trip_s / 2, 0),
        )

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        print(server.sockets[0].getsockname()[1], flush=True)
        await asyncio.sleep(max_seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target_port", type=int)
    parser.add_argument("--round-trip-ms", type=float, default=60)
    parser.add_argument("--max-seconds", type=float, default=600)
    args = parser.parse_args()
    asyncio.run(_serve(args.target_port, args.round_trip_ms / 1000, args.max_seconds))
