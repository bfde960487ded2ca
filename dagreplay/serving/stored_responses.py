"""What a simulated server remembers of its responses, so that a later call can name one instead of repeating it."""

from collections import OrderedDict

import attrs
import msgspec

from dagreplay.serving.api import Asked, BadRequestError
from live.json_text import decode_fields
from live.protocols.base import JsonObject

_MOST_BYTES = 64 * 2**20
_BYTES_PER_ENTRY = 64  # Python's own share, which is most of a short one.


class StoredResponses:
    """The oldest are forgotten first."""

    def __init__(self) -> None:
        self._histories: OrderedDict[str, list[bytes]] = OrderedDict()
        self._size_bytes = 0

    def made_whole(self, asked: Asked) -> Asked:
        if asked.protocol.name != "responses":
            return asked
        fields = decode_fields(asked.data)
        try:
            lacks = asked.protocol.make_whole(fields, self._histories.get)
        except (ValueError, RecursionError) as error:
            raise BadRequestError(f"Bad input: {error}") from None
        if lacks:
            raise BadRequestError(
                "This server knows only its own recent responses, by `previous_response_id`. Send the whole input."
            )
        return attrs.evolve(asked, data=msgspec.json.encode(fields))

    def keep(self, body: JsonObject, response: JsonObject) -> None:
        said = body["input"]
        entries = [*([said] if isinstance(said, str) else said), *response["output"]]
        self._histories[response["id"]] = history = list(map(msgspec.json.encode, entries))
        self._size_bytes += _size_bytes(history)
        while self._size_bytes > _MOST_BYTES:
            self._size_bytes -= _size_bytes(self._histories.popitem(last=False)[1])


def _size_bytes(history: list[bytes]) -> int:
    return sum(map(len, history)) + _BYTES_PER_ENTRY * len(history)
