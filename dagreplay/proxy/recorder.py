"""Writes the proxy's calls to the journal. Its methods are called one at a time, in order."""

import attrs
from msgspec.structs import replace
from multidict import MultiMapping

from dagreplay.journal.events import Details
from dagreplay.journal.replies import RawReply
from dagreplay.journal.snapshot import Snapshot
from dagreplay.journal.store import Store
from dagreplay.proxy.attempts import Attempts
from dagreplay.proxy.client_headers import Caller
from dagreplay.proxy.compression import decompressor
from dagreplay.proxy.tally import Tally
from dagreplay.support.basics import log
from dagreplay.support.service import MAX_BODY_BYTES
from graphcore.errors import RunError
from live.credentials import without_secrets
from live.protocols.base import WireProtocol


@attrs.frozen
class OpenCall:
    branch: str
    session: str | None
    details: Details
    secrets: tuple[str, ...] = attrs.field(repr=False)


class Recorder:
    def __init__(self, store: Store, tally: Tally) -> None:
        self._store, self._tally, self._attempts = store, tally, Attempts()

    def commit(
        self, branch: str, protocol: WireProtocol, body: bytes, headers: MultiMapping[str], now_ns: int
    ) -> OpenCall:
        plain = decompressor(headers.get("content-encoding"), MAX_BODY_BYTES)(body)
        snapshot, caller = Snapshot.split(plain, protocol.name, headers, self._store.recall), Caller.of(headers)
        details = snapshot.described(Details(started_ns=now_ns, proxied=True, side_call=caller.is_side_call))
        digest = self._store.append("commit", branch, caller.session, caller.parent_session, snapshot, details)
        retry_of = self._attempts.begin(branch, (caller.session, digest), caller.retry_number)
        return OpenCall(branch, caller.session, replace(details, retry_of=retry_of), snapshot.secrets)

    def remember(self, call: OpenCall, server_state: dict[str, list[bytes]], secrets: list[str]) -> None:
        secrets = [*secrets, *call.secrets]
        state = {name: [without_secrets(item, secrets) for item in items] for name, items in server_state.items()}
        try:
            self._store.remember(call.branch, state)
        except RunError as error:
            log.warning(str(error))

    def conclude(self, call: OpenCall, details: Details, reply: RawReply | None, secrets: list[str]) -> None:
        self._attempts.end(call.branch, failed=bool(details.failure))
        if reply and (secrets := [*secrets, *call.secrets]):
            output = without_secrets((details.output or "").encode(), secrets).decode()
            # A stream has its output in pieces, where no search would find the secret.
            is_in_pieces = reply.streamed and output != details.output
            reply = None if is_in_pieces else attrs.evolve(reply, body=without_secrets(reply.body, secrets))
            details = replace(details, output=output)
        try:
            self._store.append("outcome", call.branch, details=details, reply=reply)
        except RunError as error:
            details = replace(details, failure=str(error).rstrip("."))
        self._tally.concluded(call.branch, call.session, details)
