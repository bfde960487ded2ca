"""`serve` for a journal: each recorded input gets its recorded reply, and any other is refused."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter_ns
from typing import Literal

import attrs
from aiohttp import web

from dagreplay.journal.replies import RawReply, branches_with_replies, raw_reply, recall
from dagreplay.journal.snapshot import CallSettings, Snapshot, SnapshotError
from dagreplay.journal.store import opened_to_read
from dagreplay.serving.api import Asked, BadRequestError, json_response, listing_app
from dagreplay.serving.recorded_inputs import RecordedInputs
from dagreplay.support.basics import PathLike, log
from dagreplay.support.collector import collector_paused
from dagreplay.support.service import Service, error_response
from dagreplay.traces.detection import JOURNAL, detect
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.recordings.commits import Commit
from dagreplay.traces.formats.recordings.journal_reader import read_recording
from graphcore.declaring import declared
from graphcore.errors import InputError
from graphcore.units import NS_PER_S
from graphcore.wording import counted
from live.json_text import decode_readable
from live.protocols import PROTOCOLS, TOKEN_COUNTING_PATHS, protocol_at
from live.protocols.base import JsonObject, WireProtocol

Pace = Literal["instant", "recorded"]
_REFUSALS_SHOWN = 100


@attrs.frozen(kw_only=True)
class PlaybackOptions:
    """A recording to serve in place of a simulated server."""

    journal: PathLike | None = declared(
        "Answer each input that this journal has with its recorded reply, and refuse any other.", text_form="text"
    )
    pace: Pace = declared("Send a recorded reply at once, or with the timing that it had.", "instant")


@attrs.define
class PlaybackCounts:
    answered: int = 0
    refused: int = 0


class Playback(Service):
    """A journal served at `url`. In a test, check that `counts.refused` is 0, since an agent may swallow an error."""

    def __init__(self, journal: PathLike, pace: Pace, host: str, port: int) -> None:
        self._file, self._pace = TraceFile(str(journal), Path(journal).expanduser().absolute()), pace
        with collector_paused():
            commits, self._playable = _calls_of(self._file)
            self._inputs = RecordedInputs(commits)
        self._uses: Counter[str] = Counter()
        self.counts = PlaybackCounts()
        envelopes = {(commit.call.envelope, commit.call.endpoint) for commit in commits if commit.call}
        models = sorted(filter(None, {CallSettings.of(*envelope).model for envelope in envelopes}))
        super().__init__(partial(self._app, models), host, port)
        log.info(f"Playing back {counted(len(self._playable), 'call')} from {journal}.")

    def summarise(self) -> None:
        text = f"Played back {counted(self.counts.answered, 'call')}, and refused {self.counts.refused:,}."
        (log.warning if self.counts.refused else log.info)(text)

    def _app(self, models: list[str]) -> web.Application:
        app = listing_app(dict.fromkeys(models))
        app.router.add_post("/{path:.*}", self._answer)  # The proxy records under any root, such as Azure's.
        return app

    def _refuse(self, protocol: WireProtocol, status: int, cause: str) -> web.Response:
        self.counts.refused += 1
        if self.counts.refused <= _REFUSALS_SHOWN:
            log.warning(f"Refused a call. {cause}")
        return json_response(protocol.error_body(status, f"dagreplay playback: {cause}"), status)

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        if request.path.endswith(TOKEN_COUNTING_PATHS):
            return error_response(404, "dagreplay playback: a journal has no counts of tokens.")
        if (protocol := protocol_at(request.path)) is None:
            return self._refuse(PROTOCOLS["chat"], 404, f"A journal has no calls to {request.path}.")
        try:
            asked, began_ns = await Asked.of(protocol, request), perf_counter_ns()
            commit, reply = self._recorded(asked)
        except (BadRequestError, InputError) as error:
            return self._refuse(protocol, 400, str(error))
        self.counts.answered += 1
        if reply is None:
            status = _failure_status(commit) or 500
            message = f"dagreplay playback: call {commit.branch} got HTTP {status}, whose text a journal does not keep."
            return json_response(asked.protocol.error_body(status, message), status)
        if asked.streams and not reply.streamed:
            writer = asked.protocol.writer(asked.model or "", wants_usage=asked.wants_usage)
            body = writer.streamed(decode_readable(reply.body, JsonObject))
            reply = RawReply(True, body, [(at_ns, len(body)) for at_ns, _ in reply.pace[-1:]])
        return await self._send(request, reply, began_ns, is_cut=commit.details.stopped)

    def _recorded(self, asked: Asked) -> tuple[Commit, RawReply | None]:
        """The reply is None for a call that the server refused."""
        endpoint = asked.protocol.name
        with opened_to_read(self._file.path, self._file.name) as (database, _):
            try:
                nearest = self._inputs.nearest(Snapshot.split(asked.data, endpoint, {}, partial(recall, database)))
            except SnapshotError as error:
                raise BadRequestError(f"The body {error}.") from None
            if nearest is None:
                raise BadRequestError(f"The journal has no {endpoint} call.")
            first = nearest.calls[0]
            if nearest.difference:
                raise BadRequestError(
                    f"This input was not recorded. The nearest is {first.branch}, which differs {nearest.difference}."
                )
            playable = [commit for commit in nearest.calls if commit.branch in self._playable]
            if not playable and _failure_status(nearest.calls[-1]):
                return nearest.calls[-1], None
            if playable:  # An input that was recorded several times gets its replies in turn.
                commit = playable[self._uses[first.branch] % len(playable)]
                reply = raw_reply(database, commit.branch)
            if not (playable and reply):
                cause = (
                    f"it failed ({first.details.failure})" if first.details.failure else "its raw reply was not kept"
                )
                raise BadRequestError(f"This input is that of {first.branch}, but {cause}.")
        if reply.streamed and not asked.streams:
            raise BadRequestError(f"This input is that of {commit.branch}, whose reply was a stream. Ask for one.")
        self._uses[first.branch] += 1
        return commit, reply

    async def _send(self, request: web.Request, reply: RawReply, began_ns: int, *, is_cut: bool) -> web.StreamResponse:
        content_type = "text/event-stream" if reply.streamed else "application/json"
        response, sent = web.StreamResponse(headers={"content-type": content_type}), 0
        with suppress(ConnectionError):
            for at_ns, size in [*reply.pace * (self._pace == "recorded"), (0, len(reply.body))]:
                while (wait_ns := began_ns + at_ns - perf_counter_ns()) > 0:  # A timer may fire early.
                    await asyncio.sleep(wait_ns / NS_PER_S)
                await response.prepare(request)
                await response.write(reply.body[sent:size])
                sent = max(sent, size)
            if is_cut and request.transport:  # The agent stopped reading here, so no more is known.
                request.transport.close()
        return response


def _calls_of(file: TraceFile) -> tuple[list[Commit], set[str]]:
    """The calls to look among, and the branches of those that can be answered."""
    if detect(file) is not JOURNAL:
        raise InputError(f"{file.name}: is not a journal. Playback needs one that dagreplay record wrote.")
    with opened_to_read(file.path, file.name) as (database, version):
        if version == 1:
            raise InputError(
                f"{file.name}: is a journal of format 1, which lacks the raw replies that playback sends. "
                "It can still be replayed. To play it back, record the agent again."
            )
        with_replies = branches_with_replies(database)
    recording = read_recording(file)
    retried = {commit.details.retry_of for commit in recording.commits}
    commits = [commit for commit in recording.commits if commit.call and commit.branch not in retried]
    playable = with_replies & {commit.branch for commit in commits}
    if not playable:
        raise InputError(
            f"{file.name}: lacks the raw replies that playback sends. "
            "Record through dagreplay record, or pass `reply` to Journal.commit."
        )
    lacking = [
        c.branch for c in recording.commits if not (c.branch in playable or c.details.failure or c.branch in retried)
    ]
    if lacking:
        log.warning(
            f"{counted(len(lacking), 'call')} cannot be played back, first {lacking[0]!r}: "
            "no raw reply was kept, or the input is damaged."
        )
    return commits, playable


def _failure_status(commit: Commit) -> int | None:
    status = (commit.details.failure or "").removeprefix("HTTP ")
    return int(status) if status.isdecimal() and int(status) >= 400 else None
