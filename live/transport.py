"""One HTTP exchange, from dispatch to body EOF."""

import asyncio
import errno
from collections.abc import Mapping
from time import perf_counter_ns

import aiohttp
from yarl import URL

from graphcore.record import Record
from live.address import Address, Redactor
from live.options import LiveOptions
from live.reply import ERROR_TEXT_BYTES, Reply

REUSE_WITHIN_S = 0.12
"""Pre-flight proves that a socket survives a little longer than this."""
NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_ERROR_CHARS = 500


def make_redactor(options: LiveOptions) -> Redactor:
    from_urls = [secret for url in options.urls for secret in Address.parse(url).secrets]
    return Redactor([options.api_key or "", *options.headers.values(), *from_urls])


def open_session(
    address: Address, options: LiveOptions, *, reuse_within_s: float = 0, trace: aiohttp.TraceConfig | None = None
) -> aiohttp.ClientSession:
    """No pool limit, no timeout of aiohttp's own, no compression and no cookies."""
    headers = {"content-type": "application/json", "accept-encoding": "identity", "user-agent": "dagreplay"}
    if authorization := address.login or (options.api_key and f"Bearer {options.api_key}"):
        headers["authorization"] = authorization
    if reuse_within_s:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=reuse_within_s)
    else:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(
        connector=connector,
        headers=headers | {name.lower(): value for name, value in options.headers.items()},
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        trace_configs=[trace] if trace else None,
    )


def describe_network_error(error: BaseException) -> tuple[str, str]:
    """Our words, then the library's."""
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
        return "out of open files; raise the limit with ulimit -n, or add --workers", ""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "the server's certificate is not trusted; name its authority in SSL_CERT_FILE", str(error)
    if isinstance(error, aiohttp.ClientConnectorError):
        return "cannot connect", str(error)
    if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientOSError):
        return "the connection broke (if the server drops idle ones, use --fresh-connections)", str(error)
    return "the connection broke before the reply's end", f"{type(error).__name__}: {error}"


def fault_text(fault: tuple[str, str], redactor: Redactor) -> str:
    cause, evidence = fault
    return f"{cause}: {' '.join(redactor.error(evidence).split())[:_ERROR_CHARS]}" if evidence else cause


class Exchange:
    """Stamps a record as events happen, so that it is right whenever the exchange is abandoned."""

    __slots__ = ("last_byte_ns", "record", "reply", "task")
    task: "asyncio.Task[None]"

    def __init__(self, record: Record, *, keep_output: bool = False) -> None:
        self.record = record
        self.reply = Reply(keep_output=keep_output)
        self.last_byte_ns = 0

    async def send(
        self, session: aiohttp.ClientSession, url: URL, body: bytes, headers: Mapping[str, str], redactor: Redactor
    ) -> None:
        record, reply = self.record, self.reply
        record.start_perf_ns = self.last_byte_ns = perf_counter_ns()
        try:
            async with session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                record.http_status = response.status
                self.last_byte_ns = perf_counter_ns()
                end_ns = await (self._read_stream if response.status == 200 else self._read_refusal)(response)
        except NETWORK_ERRORS as error:
            end_ns = perf_counter_ns()
            reply.fault = reply.fault or describe_network_error(error)
        record.end_perf_ns = end_ns
        self.copy_progress()
        if reply.fault:
            record.status, record.error = "error", fault_text(reply.fault, redactor)
        else:
            record.status = "ok"

    def copy_progress(self) -> None:
        record, reply, usage = self.record, self.reply, self.reply.usage
        record.first_token_perf_ns, record.last_token_perf_ns = reply.first_token_ns, reply.last_token_ns
        record.last_event_perf_ns = reply.last_event_ns
        record.usage_prompt_tokens, record.usage_completion_tokens = usage.prompt_tokens, usage.completion_tokens
        record.usage_cached_tokens = usage.cached_tokens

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
        text = b""
        while len(text) < ERROR_TEXT_BYTES and (data := await response.content.readany()):
            text += data
        self.reply.fault = (cause, text.decode(errors="replace"))
        self.last_byte_ns = perf_counter_ns()
        return self.last_byte_ns
