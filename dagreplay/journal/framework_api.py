"""The journal as an agent framework uses it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import attrs
import msgspec

from dagreplay.journal.events import Details, with_reply
from dagreplay.journal.replies import RawReply
from dagreplay.journal.snapshot import Snapshot, SnapshotError
from dagreplay.journal.store import Store
from dagreplay.support.basics import PathLike
from graphcore.errors import InputError, require_amount, require_choice
from graphcore.graph import Endpoint, Relation, Trigger
from graphcore.units import ms_to_ns, s_to_ns
from live.credentials import without_secrets
from live.protocols import PROTOCOLS


@attrs.frozen
class Dependency:
    """A branch that a commit waited for. Without `delay_ms`, the delay is the recorded gap, or else 0."""

    branch: str
    relation: Relation = "join"
    trigger: Trigger = "completion"
    delay_ms: float | None = None


class Journal:
    """One ordered log of commits, abandons and reclaims, in an SQLite file that only its owner can read.

    Threads and processes may write to one file together. When a method returns, its event
    survives the death of the process.
    """

    def __init__(self, path: PathLike) -> None:
        self._store = Store(Path(path))

    @property
    def path(self) -> Path:
        return self._store.path

    def commit(
        self,
        branch: str,
        agent: str,
        parent: str | None,
        inputs: Mapping[str, Any],
        *,
        output: str | None = None,
        started_s: float | None = None,
        ended_s: float | None = None,
        after: Iterable[str | Dependency] = (),
        prompt_tokens: int | None = None,
        completion_tokens: int | None = None,
        endpoint: Endpoint | None = None,
        headers: Mapping[str, str] | None = None,
        reply: object = None,
    ) -> None:
        """Freeze `inputs`, a whole request body, as the input of `branch`.

        `parent` is the agent that `agent` was forked from. Times are seconds on any one clock, such as
        `time.time()`. `after` names branches that it waited for, beyond its agent's previous one.

        `endpoint` is needed for a "messages" or "responses" body. Of `headers`, only the API's version and beta
        headers are kept. `reply` is the whole unstreamed response, as JSON data or as the SDK's object: it gives
        the output and the token counts, and lets the call be played back.
        """
        _require_names(branch=branch, agent=agent, **({} if parent is None else {"parent": parent}))
        if endpoint is not None:
            require_choice("endpoint", endpoint, tuple(PROTOCOLS))
        require_amount("started_s", started_s, allow_zero=True)
        require_amount("ended_s", ended_s, allow_zero=True)
        if started_s is not None and ended_s is not None and ended_s < started_s:
            raise InputError(f"Branch {branch!r} ends before it starts. Take both times from one clock.")
        details = {
            "output": output,
            "started_ns": None if started_s is None else s_to_ns(started_s),
            "ended_ns": None if ended_s is None else s_to_ns(ended_s),
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "after": [_wait(item) for item in ([after] if isinstance(after, str | Dependency) else after)],
        }
        try:
            body = msgspec.json.encode(inputs, enc_hook=_as_sent)
            snapshot = Snapshot.split(body, endpoint, headers or {}, self._store.recall)
            described = snapshot.described(msgspec.convert(details, Details))
            if reply is None:
                self._store.append("commit", branch, agent, parent, snapshot, described)
            else:
                self._commit_with_reply(branch, agent, parent, snapshot, described, reply)
        except SnapshotError as error:
            raise InputError(f"The input of branch {branch!r} {error}. Pass the whole request body.") from None
        except (TypeError, UnicodeError, msgspec.ValidationError) as error:
            raise InputError(f"Branch {branch!r} cannot be committed: {error}.") from None

    def _commit_with_reply(
        self, branch: str, agent: str, parent: str | None, snapshot: Snapshot, details: Details, reply: object
    ) -> None:
        body = without_secrets(msgspec.json.encode(reply, enc_hook=_as_sent), snapshot.secrets)
        reader = PROTOCOLS[snapshot.endpoint].reader(keep_output=True)
        reader.take_events([body], 1)
        if reader.fault or not reader.finished:
            raise InputError(
                f"The reply of branch {branch!r} is not a whole, successful {snapshot.endpoint} response. "
                "Check `endpoint`, or pass only its text as `output`."
            )
        took_ns = 0 if details.ended_ns is None or details.started_ns is None else details.ended_ns - details.started_ns
        raw = RawReply(False, body, [(took_ns, len(body))])
        self._store.append("commit", branch, agent, parent, snapshot, with_reply(details, reader), raw)
        if state := reader.server_state():
            self._store.remember(branch, state)

    def abandon(self, branch: str, agent: str) -> None:
        """Note that a branch was given up. It is not replayed, even if it was committed."""
        _require_names(branch=branch, agent=agent)
        self._store.append("abandon", branch, agent)

    def reclaim(self, agent: str) -> None:
        """Note that an agent's state was freed. Its children's commits replay with `parent_truncated`."""
        _require_names(agent=agent)
        self._store.append("reclaim", agent=agent)

    def close(self) -> None:
        self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __fspath__(self) -> str:
        return str(self.path)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Journal, (self.path,)


def _require_names(**names: object) -> None:
    for role, name in names.items():
        if not (isinstance(name, str) and name):
            raise InputError(f"{role} must be a non-empty string, not {name!r}.")


def _wait(item: str | Dependency) -> dict[str, object]:
    wait = item if isinstance(item, Dependency) else Dependency(item)
    require_amount("delay_ms", wait.delay_ms, allow_zero=True)
    if wait.trigger == "dispatch" and wait.relation != "spawn":
        raise InputError(f"The dependency on {wait.branch!r} uses the dispatch trigger, so its relation must be spawn.")
    delay_ns = None if wait.delay_ms is None else ms_to_ns(wait.delay_ms)
    return {"branch": wait.branch, "relation": wait.relation, "trigger": wait.trigger, "delay_ns": delay_ns}


def _as_sent(value: Any) -> object:
    """Agents append the openai client's own message objects to their history; this is how it sends them."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True, by_alias=True)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} is not JSON")
