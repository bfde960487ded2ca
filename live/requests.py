"""Turns a request of the graph into where it goes, its headers and its body."""

from collections.abc import Iterator

from graphcore.engine import Release
from graphcore.graph import Request
from graphcore.record import Record
from graphcore.sticky import SessionHomes
from live.headers import ReplayHeaders
from live.job import Job
from live.plan import Envelope
from live.prompts import PromptMaker
from live.protocols import PROTOCOLS
from live.reply import Reply
from live.words import TOKEN_BYTES

PROMPT_TOLERANCE = 0.02
_PROMPTS_CACHED_PER_PLAY = 4


class RequestMaker:
    def __init__(self, job: Job, most_cache_bytes: int, first_target: int) -> None:
        graph, plan, options = job.load.graph, job.plan, job.plan.options
        cache_bytes = min(most_cache_bytes, _working_set_bytes(job))
        self._graph, self._plan, self._primers = graph, plan, job.load.primers
        self._synthetic_reader = PROTOCOLS[options.endpoint].reader
        self._parent_sessions = graph.parent_sessions
        self._headers = ReplayHeaders(options.session_headers, options.headers)
        self._removed_keys = {key for key, value in options.extra_body.items() if value is None}
        if not all(target.takes_stream_options for target in plan.targets):
            self._removed_keys.add("stream_options")
        self._prompts = PromptMaker(graph.prompts, options.salt, options.prompts, cache_bytes)
        self._envelopes = [
            {name: Envelope(served.name, served.dialect, options) for name, served in target.models.items()}
            for target in plan.targets
        ]
        self._homes = SessionHomes(len(plan.targets), first_target) if len(plan.targets) > 1 else None

    def forget(self, copy: int) -> None:
        if self._homes:
            self._homes.forget(copy)

    def target_number(self, serial: int) -> int:
        if self._homes is None:
            return 0
        copy, index = divmod(serial, len(self._graph.requests))
        play = self._graph.plays[self._graph.play_number(index)]
        return self._homes.of(copy, play.id, self._graph.requests[index].session_id)

    def headers(self, release: Release) -> dict[str, str]:
        graph = self._graph
        number, session = graph.play_number(release.index), graph.requests[release.index].session_id
        play_token = f"{self._plan.run_token}-{release.copy * len(graph.plays) + number}"
        parent = self._parent_sessions.get((graph.plays[number].id, session))
        headers = self._headers.of(release.request.id, play_token, session, parent)
        if frozen := release.request.frozen:
            headers |= self._plan.options.headers_for(frozen.endpoint, self._graph.recorded[frozen.key].headers)
        return headers

    def reply_reader(self, request: Request) -> Reply:
        if request.frozen:
            return PROTOCOLS[request.frozen.endpoint].reader(keep_output=True)
        return self._synthetic_reader()

    def body_pieces(self, serial: int) -> Iterator[bytes]:
        """Each piece is little work, so that building can stop between them."""
        copy, index = divmod(serial, len(self._graph.requests))
        request = self._graph.requests[index]
        if request.frozen:
            recorded = self._graph.recorded[request.frozen.key].body()
            model = self._plan.options.served_name(request.model)
            yield PROTOCOLS[request.frozen.endpoint].for_replay(recorded, model, self._removed_keys)
            return
        number = self.target_number(serial)
        envelope = self._envelopes[number][request.model]
        template_tokens = self._plan.targets[number].models[request.model].template_tokens
        yield envelope.opening(1 if serial in self._primers else request.output_length or 1)
        yield from self._prompts.pieces(copy, index, max(1, request.input_length - template_tokens))
        yield envelope.closing

    def lengths_differ(self, request: Request, record: Record) -> bool:
        """Whether the server's counts are not what was asked for."""
        if request.frozen:
            return False
        prompt, output = record.usage_prompt_tokens, record.usage_completion_tokens
        if output is not None and output not in (request.output_length, request.output_length or 1):
            return True
        template_tokens = self._plan.targets[record.replica or 0].models[request.model].template_tokens
        # Pre-flight has checked that prompts shorter than the template hardly add to the total, unless told not to.
        if prompt is None or (request.input_length <= template_tokens and not self._plan.options.loose_lengths):
            return False
        return abs(prompt - request.input_length) > PROMPT_TOLERANCE * request.input_length


def _working_set_bytes(job: Job) -> int:
    """Enough to cache the prompts of the plays in progress, so that finished plays do not fill the budget."""
    load = job.load
    requests, plays = load.graph.requests, len(load.graph.plays)
    mean_bytes = TOKEN_BYTES * sum(request.input_length for request in requests) // len(requests)
    at_once = len(load.in_progress) or min(load.options.lanes or plays, plays)
    return _PROMPTS_CACHED_PER_PLAY * at_once * mean_bytes + 2**23
