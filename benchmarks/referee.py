"""A cheap OpenAI-style SSE server on 127.0.0.1 that logs what it saw, on the host's monotonic clock.

It shares no code with dagreplay, so its log is independent evidence.
It prints its URL, serves until SIGINT, SIGTERM or --max-seconds, then writes the log.
A word of a text prompt counts as one token.
"""

import argparse
import asyncio
import hashlib
import json
import re
import signal
import ssl
import zlib
from pathlib import Path
from time import perf_counter_ns
from typing import Any
from urllib.parse import unquote

import uvloop

FAULTS = ["http500", "http429", "drop", "error-event", "no-finish", "stall", "short", "no-usage"]
LIMIT = re.compile(rb'"max_(?:completion_)?tokens"\s*:\s*(\d+)')
STREAM = re.compile(rb'"stream"\s*:\s*true')
STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
BODY_EOF = b"0\r\n\r\n"
BLOCK_TOKENS = 64


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def whole_response(status: str, payload: dict[str, Any], extra: str = "") -> bytes:
    body = json.dumps(payload).encode()
    head = f"HTTP/1.1 {status}\r\ncontent-type: application/json\r\n{extra}content-length: {len(body)}\r\n\r\n"
    return head.encode() + body


def usage_fields(prompt: int, output: int) -> dict[str, int]:
    return {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output}


def inspect_prompt(body: bytes) -> dict[str, Any]:
    """Token count, digests, and one running checksum per whole 64-token block."""
    request = json.loads(body)
    prompt = request.get("prompt")
    canonical = json.dumps(request.get("messages", prompt), sort_keys=True).encode()
    if prompt is None:
        contents = (message.get("content") or "" for message in request["messages"])
        prompt = "\n".join(c if isinstance(c, str) else " ".join(p.get("text", "") for p in c) for c in contents)
    tokens = prompt.split() if isinstance(prompt, str) else [str(token) for token in prompt]
    blocks, crc = [], 0
    for end in range(BLOCK_TOKENS, len(tokens) + 1, BLOCK_TOKENS):
        crc = zlib.crc32(" ".join(tokens[end - BLOCK_TOKENS : end]).encode(), crc)
        blocks.append(crc)
    return {
        "prompt_tokens": len(tokens),
        "prompt_sha256": hashlib.sha256(canonical).hexdigest(),
        "body_sha256": hashlib.sha256(body).hexdigest(),
        "blocks": blocks,
    }


class Wire:
    """The SSE bytes of one endpoint in one framing."""

    def __init__(self, chat: bool, framing: str) -> None:
        self.chat, self.framing = chat, framing
        self.opening = self.choice({"role": "assistant", "content": ""}) if chat else b""
        self.token = self.choice({"content": " caf\u00e9" if framing == "awkward" else " the"})
        self.finish = self.choice({}, "length")
        self.done = self.event("[DONE]")

    def event(self, data: str) -> bytes:
        if self.framing == "plain":
            return chunk(f"data: {data}\n\n".encode())
        raw = f": ping\r\n\r\ndata:{data}\r\n\r\n".encode()
        cut = raw.find(b"\xc3") + 1 or len(raw) - 1  # Inside a character, or else inside a CRLF.
        return chunk(raw[:cut]) + chunk(raw[cut:])

    def json_event(self, **fields: object) -> bytes:
        kind = "chat.completion.chunk" if self.chat else "text_completion"
        return self.event(
            json.dumps({"id": "r", "object": kind, "created": 1, "model": "referee", **fields}, ensure_ascii=False)
        )

    def choice(self, delta: dict[str, Any], finish: str | None = None) -> bytes:
        output = {"delta": delta} if self.chat else {"text": delta.get("content", "")}
        return self.json_event(choices=[{"index": 0, **output, "finish_reason": finish}])

    def unstreamed(self, output: int, usage: tuple[int, int] | None) -> dict[str, Any]:
        reply = (
            {"message": {"role": "assistant", "content": " the" * output}} if self.chat else {"text": " the" * output}
        )
        choices = [{"index": 0, **reply, "finish_reason": "length"}]
        return {"id": "r", "model": "referee", "choices": choices, "usage": usage and usage_fields(*usage)}


class Connection(asyncio.Protocol):
    def __init__(self, args: argparse.Namespace, wires: dict[bool, Wire], log: list[dict[str, Any]]) -> None:
        self.args, self.wires, self.log = args, wires, log
        self.loop = asyncio.get_running_loop()
        self.buffer = bytearray()
        self.head = ""
        self.length = 0
        self.idle: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        if self.args.close_unused:
            self.idle = self.loop.call_later(self.args.idle_close_ms / 1000, transport.close)

    def data_received(self, data: bytes) -> None:
        now = perf_counter_ns()
        if not self.buffer and not self.head:
            self.arrival_ns = now
            if self.idle:
                self.idle.cancel()
        self.buffer += data
        if not self.head:
            end = self.buffer.find(b"\r\n\r\n")
            if end < 0:
                return
            self.head = self.buffer[:end].decode("latin-1")
            del self.buffer[: end + 4]
            lines = (line.partition(":") for line in self.head.split("\r\n")[1:])
            self.headers = {name.lower(): value.strip() for name, _, value in lines}
            self.length = int(self.headers.get("content-length", 0))
        if len(self.buffer) >= self.length:
            method, path, _ = self.head.split(" ", 2)
            body, self.head = bytes(self.buffer), ""
            self.buffer.clear()
            self.route(method, path, body, now)

    def route(self, method: str, path: str, body: bytes, body_ns: int) -> None:
        if method == "GET" and path in ("/v1/models", "/health"):
            self.transport.write(
                whole_response("200 OK", {"object": "list", "data": [{"id": "referee", "object": "model"}]})
            )
        elif method == "POST" and path in ("/v1/chat/completions", "/v1/completions"):
            try:
                self.complete("chat" in path, body, body_ns)
            except (ValueError, KeyError) as error:
                self.transport.write(
                    whole_response(
                        "400 Bad Request", {"error": {"message": f"need a JSON body with a length: {error!r}"}}
                    )
                )
        else:
            self.transport.write(whole_response("404 Not Found", {"error": {"message": "no such route"}}))

    def complete(self, chat: bool, body: bytes, body_ns: int) -> None:
        args, wire = self.args, self.wires[chat]
        request_id = unquote(self.headers.get("x-replay-request-id", "")) or None
        limit = LIMIT.search(body[:600]) or LIMIT.search(body[-600:]) or LIMIT.search(body)
        output = int(limit[1]) if limit else 16
        entry: dict[str, Any] = {
            "request_id": request_id,
            "arrival_ns": self.arrival_ns,
            "body_ns": body_ns,
            "max_tokens": output,
            "eof_ns": None,
        }
        entry["session"] = self.headers.get("x-session-id") or self.headers.get("x-correlation-id")
        entry["authorization"] = self.headers.get("authorization")
        entry |= {} if args.light else inspect_prompt(body)
        self.log.append(entry)

        fault = args.fault.get(request_id)
        if fault in ("http500", "http429"):
            status = "500 Internal Server Error" if fault == "http500" else "429 Too Many Requests"
            entry["eof_ns"] = perf_counter_ns()
            self.transport.write(whole_response(status, {"error": {"message": "injected"}}, "retry-after: 1\r\n"))
            return
        output = max(1, output // 2) if fault == "short" else output
        usage = (
            None
            if args.light or fault == "no-usage"
            else (entry["prompt_tokens"] + chat * args.template_tokens, output)
        )
        if not STREAM.search(body[-600:]) and not STREAM.search(body):
            entry["eof_ns"] = perf_counter_ns()
            self.transport.write(whole_response("200 OK", wire.unstreamed(output, usage)))
            return
        ending = wire.finish
        if usage and b'"include_usage"' in body:
            entry["usage"] = usage
            ending += wire.json_event(choices=[], usage=usage_fields(*usage))
        ending = {"error-event": wire.event('{"error":{"message":"injected"}}') + wire.done, "no-finish": b""}.get(
            fault, ending + wire.done
        )

        steps: list[tuple[float, bytes | None]] = [(args.ttft_ms, STREAM_HEAD + wire.opening + wire.token)]
        steps += [(args.itl_ms, wire.token)] * (output - 1) if args.itl_ms else [(0, wire.token * (output - 1))]
        if fault in ("drop", "stall"):
            steps = [steps[0], (5, None)] if fault == "drop" else steps[:1]
        else:
            steps += [(args.usage_ms, ending), (args.hold_ms, BODY_EOF)]
        self.send(steps, 0, entry, waited=False)

    def send(self, steps: list[Any], index: int, entry: dict[str, Any], waited: bool = True) -> None:
        """Write every step up to the next wait, in one piece. A step of None drops the connection."""
        parts = []
        while index < len(steps) and (waited or not steps[index][0]):
            parts.append(steps[index][1])
            index, waited = index + 1, False
        if self.transport.is_closing():
            return
        if None in parts:
            self.transport.abort()
            return
        finished = bool(parts) and parts[-1] is BODY_EOF
        if finished:
            entry["eof_ns"] = perf_counter_ns()  # Before the write: no client can see EOF earlier.
        self.transport.write(b"".join(parts))
        if index < len(steps):
            self.loop.call_later(steps[index][0] / 1000, self.send, steps, index, entry)
        elif finished and self.args.idle_close_ms is not None:
            self.idle = self.loop.call_later(self.args.idle_close_ms / 1000, self.transport.close)
            if self.args.idle_close_ms < 5:
                self.transport.pause_reading()  # As llama.cpp does: whatever is sent next is lost.


async def serve(args: argparse.Namespace) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    log: list[dict[str, Any]] = []
    wires = {chat: Wire(chat, args.framing) for chat in (True, False)}
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER) if args.tls_pem else None
    if tls:
        tls.load_cert_chain(args.tls_pem)
    server = await loop.create_server(
        lambda: Connection(args, wires, log), "127.0.0.1", args.port, backlog=8192, ssl=tls
    )
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stop.set)
    loop.call_later(args.max_seconds, stop.set)
    print(f"http{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await stop.wait()
    server.close()
    with Path(args.log).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in log)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log", required=True, help="JSONL file, written on exit")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--ttft-ms", type=float, default=0)
    parser.add_argument("--itl-ms", type=float, default=0)
    parser.add_argument("--usage-ms", type=float, default=0, help="wait between the last token and usage + [DONE]")
    parser.add_argument("--hold-ms", type=float, default=0, help="wait between [DONE] and body EOF")
    parser.add_argument("--template-tokens", type=int, default=0, help="tokens a chat template adds to reported usage")
    parser.add_argument("--idle-close-ms", type=float, help="close idle sockets after this; 1 acts like llama.cpp")
    parser.add_argument("--close-unused", action="store_true", help="also close sockets that never had a request")
    parser.add_argument("--tls-pem", help="serve HTTPS with the key and certificate in this file")
    parser.add_argument("--framing", choices=["plain", "awkward"], default="plain")
    parser.add_argument("--fault", action="append", default=[], metavar="ID=KIND", help=f"KIND: {', '.join(FAULTS)}")
    parser.add_argument("--light", action="store_true", help="for timing: do not parse prompts, send no usage")
    parser.add_argument("--max-seconds", type=float, default=600)
    args = parser.parse_args()
    args.fault = dict(item.rsplit("=", 1) for item in args.fault)
    if unknown := set(args.fault.values()) - set(FAULTS):
        parser.error(f"unknown fault: {', '.join(unknown)}")
    uvloop.run(serve(args))


if __name__ == "__main__":
    main()
