"""An *output* is a reply as one string, the same for every protocol: its text, then a line for each tool call."""

from collections.abc import Iterable

import msgspec

_CALL_MARK = "[tool call] "


def render_output(text: str, calls: Iterable[tuple[str, str]]) -> str:
    """Each call is a name and its arguments."""
    return "\n".join(filter(None, [text, *[f"{_CALL_MARK}{name}({arguments})" for name, arguments in calls]]))


def split_output(output: str) -> tuple[str, list[tuple[str, str]]]:
    """The text and the calls that `render_output` was given."""
    if _CALL_MARK not in output:
        return output, []
    text, *lines = f"\n{output}".split(f"\n{_CALL_MARK}")
    calls = []
    for line in lines:
        name, opened, arguments = line.partition("(")
        if not (opened and arguments.endswith(")")):  # The model wrote the mark itself.
            return output, []
        calls.append((name, arguments[:-1]))
    return text[1:], calls


def with_canonical_arguments(output: str) -> str:
    """The same output for the same calls, however a server spaced, escaped or ordered their JSON."""
    text, calls = split_output(output)
    return render_output(text, [(name, canonical_json(arguments or "{}")) for name, arguments in calls])


def canonical_json(text: str) -> str:
    """Text that is not JSON stays as it is."""
    try:
        return msgspec.json.encode(msgspec.json.decode(text), order="sorted").decode()
    except (ValueError, RecursionError):
        return text
