"""One HTTP exchange, from dispatch to body EOF."""

import asyncio
from collections.abc import Mapping
from time import perf_counter_ns

import aiohttp
from yarl import URL

from graphcore.record import Record
from live.address import Address
from live.connections import Connections, Evidence
from live.credentials import Redactor, split_credentials
from live.network import NETWORK_ERRORS, TURNED_AWAY_STATUSES, describe_network_error, fault_text, retry_after_ns
from live.options import LiveOptions
from live.reply import ERROR_TEXT_BYTES, Reply
from live.sockets import chosen_socket

_STREAM = "text/event-stream"


def make_redactor(options: LiveOptions) -> Redactor:
    from_urls = [secret for url in options.urls for secret in Address.parse(url).secrets]
    _, from_body = split_credentials(options.extra_body)
    return Redactor([options.api_key or "", *options.headers.values(), *from_urls, *from_body])


def request_headers(address: Address, options: LiveOptions) -> dict[str, str]:
    headers = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "dagreplay"}
    if authorization := address.login or (options.api_key and f"Bearer {options.api_key}"):
        headers["authorization"] = authorization
    headers |= options.headers_for(options.endpoint)
    return headers | {name.lower(): value for name, value in options.headers.items()}


def open_connections(address: Address, options: LiveOptions, known: Evidence) -> Connections:
    return Connections(
        address.base,
        known,
        insecure=options.insecure,
        reuse=not options.fresh_connections,
        has_peers=options.workers > 1,
        headers=request_headers(address, options),
    )


class Exchange:
    """Stamps a record as events happen, so that it is right whenever the exchange is abandoned."""

    __slots__ = ("last_byte_ns", "record", "reply", "task")
    task: "asyncio.Task[None]"

    def __init__(self, record: Record, reply: Reply) -> None:
        self.record = record
        self.reply = reply
        self.last_byte_ns = 0

    async def send(
        self, connections: Connections, url: URL, body: bytes, headers: Mapping[str, str], redactor: Redactor
    ) -> None:
        record, reply = self.record, self.reply
        record.start_perf_ns = self.last_byte_ns = perf_counter_ns()
        socket = connections.take_ready()
        try:
            if socket:
                record.connect_ns = 0
            else:
                socket = await connections.connect()
                record.connect_ns = connections.setup_part_ns(perf_counter_ns() - record.start_perf_ns)
            chosen_socket.set(socket)
            async with connections.session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                record.http_status = response.status
                connections.answered(socket)
                self.last_byte_ns = perf_counter_ns()
                end_ns = await (self._read_stream if response.status == 200 else self._read_refusal)(response)
        except NETWORK_ERRORS as error:
            end_ns = perf_counter_ns()
            reply.fault = reply.fault or describe_network_error(error)
            if record.http_status is None:  # A port forwarder accepts the connection, and only then drops it.
                record.retry_after_ns = 0
        finally:
            if socket:
                connections.give_back(socket, _STREAM if reply.finished and not reply.fault else None)
        record.end_perf_ns = end_ns
        if reply.error_code in TURNED_AWAY_STATUSES:  # SGLang reports overload inside the stream.
            record.retry_after_ns = 0
        if reply.fault:
            record.status, record.error = "error", fault_text(reply.fault, redactor)
        else:
            record.status = "ok"
        self.copy_progress()

    def copy_progress(self) -> None:
        record, reply, usage = self.record, self.reply, self.reply.usage
        record.first_token_perf_ns, record.last_token_perf_ns, record.stream_chunks = reply.token_times()
        record.last_event_perf_ns = reply.last_event_ns
        record.usage_prompt_tokens, record.usage_completion_tokens = usage.prompt_tokens, usage.completion_tokens
        record.usage_cached_tokens = usage.cached_prompt_tokens()
        record.streamed_tokens = reply.streamed_tokens()
        if record.streamed_tokens is None and record.status != "ok":  # Usage comes last, so count what arrived.
            record.streamed_tokens = record.stream_chunks or None

    async def _read_stream(self, response: aiohttp.ClientResponse) -> int:
        content, reply = response.content, self.reply
        while True:
            data = await content.readany()
            now_ns = self.last_byte_ns = perf_counter_ns()  # Stamp first: parsing must not move an anchor.
            if data:
                reply.feed(data, now_ns)
            if reply.fault:
                return now_ns
            if content.at_eof():
                reply.end(now_ns)
                return now_ns

    async def _read_refusal(self, response: aiohttp.ClientResponse) -> int:
        cause = f"HTTP {response.status}" + (" (redirects are not followed)" if response.status // 100 == 3 else "")
        self.reply.fault = (cause, "")
        if response.status in TURNED_AWAY_STATUSES:
            self.record.retry_after_ns = retry_after_ns(response.headers)
        text = b""
        while len(text) < ERROR_TEXT_BYTES and (data := await response.content.readany()):
            text += data
        self.reply.fault = (cause, text.decode(errors="replace"))
        self.last_byte_ns = perf_counter_ns()
        return self.last_byte_ns
