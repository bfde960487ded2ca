"""Takes spans out of their wrappers: OTLP, Tempo, Jaeger, the flat one of inference-perf, and none."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any

import attrs
import msgspec
from msgspec import Meta, Raw, field

from dagreplay.support.field_types import Tokens
from dagreplay.traces.chains import unix_ns
from dagreplay.traces.files import TraceFile
from dagreplay.traces.invalid import names_in
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import ABSENT, OpenSchema, RowDecoder, explain, is_given
from graphcore.limits import MAX_TIME_NS, MAX_TOKENS

_TRACE_KEYS = ("traceId", "traceID", "trace_id")
_KEPT_ATTRIBUTES = ("gen_ai.", "llm.request.", "llm.usage.", "error", "otel.status_code")
_ERROR_CODES = (2, "2", "ERROR", "STATUS_CODE_ERROR")
_NS_PER_US = 1000
Time = Annotated[int, Meta(ge=0, le=MAX_TIME_NS)] | Annotated[float, Meta(ge=0, le=MAX_TIME_NS)]


class Wrapper(OpenSchema):
    """Any level above the spans. OTLP's keys are in camel case, or in snake case where protobuf's names were kept."""

    spans: list[Raw] | None = None
    resource_spans: "list[Wrapper] | None" = None
    resource_spans_camel: "list[Wrapper] | None" = field(name="resourceSpans", default=None)
    scope_spans: "list[Wrapper] | None" = None
    scope_spans_camel: "list[Wrapper] | None" = field(name="scopeSpans", default=None)
    library_spans: "list[Wrapper] | None" = field(name="instrumentationLibrarySpans", default=None)
    batches: "list[Wrapper] | None" = None
    data: "list[Wrapper] | None" = None
    trace: "Wrapper | None" = None
    result: "Wrapper | None" = None
    attributes: Raw = ABSENT
    """Given if this is no wrapper, but a span on a line of its own."""

    def all_spans(self) -> Iterator[Raw]:
        yield from self.spans or ()
        for inner in msgspec.structs.astuple(self)[1:-1]:
            for wrapper in inner if isinstance(inner, list) else filter(None, [inner]):
                yield from wrapper.all_spans()


class Attribute(OpenSchema):
    key: str
    value: Raw = ABSENT


class Reference(OpenSchema):
    span_id: str = field(name="spanID")


class Status(OpenSchema):
    code: int | str | None = None
    status_code: str | None = None


class Context(OpenSchema):
    trace_id: str | None = None
    span_id: str | None = None


class SpanRow(OpenSchema):
    """The keys of all wrappers together."""

    name: str | None = None
    status: Status | str | None = None
    attributes: list[Attribute] | dict[str, Raw] | None = None
    # OTLP and Tempo.
    otlp_trace: str | None = field(name="traceId", default=None)
    otlp_id: str | None = field(name="spanId", default=None)
    otlp_parent: str | None = field(name="parentSpanId", default=None)
    otlp_start_ns: Time | None = field(name="startTimeUnixNano", default=None)
    otlp_end_ns: Time | None = field(name="endTimeUnixNano", default=None)
    # The flat wrapper, and OTLP in snake case.
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    start_time_unix_nano: Time | None = None
    end_time_unix_nano: Time | None = None
    # The console exporter of Python's SDK, with the flat wrapper's times.
    context: Context | None = None
    parent_id: str | None = None
    # Jaeger.
    jaeger_trace: str | None = field(name="traceID", default=None)
    jaeger_id: str | None = field(name="spanID", default=None)
    jaeger_name: str | None = field(name="operationName", default=None)
    jaeger_start_us: Time | None = field(name="startTime", default=None)
    duration_us: Time | None = field(name="duration", default=None)
    references: list[Reference] | None = None
    tags: list[Attribute] | None = None


@attrs.define(eq=False)
class Span:
    trace: str
    id: str
    parent_id: str | None
    name: str
    start_ns: int
    end_ns: int
    failed: bool
    attributes: dict[str, Any]
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int
    file: TraceFile
    line: int
    parent: "Span | None" = None

    def text(self, key: str) -> str:
        return str(self.attributes.get(key) or "")


def read_spans(files: Sequence[TraceFile], reading: Reading) -> dict[str, list[Span]]:
    """By trace, in order of start. A span that was exported twice counts once."""
    decode_wrapper, decode_span = RowDecoder(Wrapper, reading.note), RowDecoder(SpanRow, reading.note)

    def parse(text: str) -> list[Raw]:
        wrapper = decode_wrapper(text)
        return list(wrapper.all_spans()) or [Raw(text.encode())] * is_given(wrapper.attributes)

    traces: dict[str, dict[str, Span]] = {}
    for file, line, raw_spans in reading.each_row(files, parse, *_TRACE_KEYS):
        for number, raw in enumerate(raw_spans, 1):
            try:
                span = _span(decode_span(raw), file, line)
            except RowError as error:
                names = names_in(bytes(raw).decode(errors="replace"), _TRACE_KEYS)
                reading.invalid.add_row(f"{file.place(line)}: span {number}: {error}", names)
            else:
                traces.setdefault(span.trace, {}).setdefault(span.id, span)
    for spans in traces.values():
        _link_parents(spans)
    return {trace: sorted(spans.values(), key=lambda s: (s.start_ns, s.id)) for trace, spans in traces.items()}


def _link_parents(spans: dict[str, Span]) -> None:
    """From the roots down, so that spans which name one another as parents are left without any."""
    children: dict[str | None, list[Span]] = {}
    for span in spans.values():
        children.setdefault(span.parent_id if span.parent_id in spans else None, []).append(span)
    for parent in (reached := children.pop(None, [])):
        for child in children.pop(parent.id, ()):
            child.parent = parent
            reached.append(child)


def _span(row: SpanRow, file: TraceFile, line: int) -> Span:
    ids = row.context or row
    trace, own = row.otlp_trace or ids.trace_id or row.jaeger_trace, row.otlp_id or ids.span_id or row.jaeger_id
    if not (trace and own):
        raise RowError("it has no trace id or no span id. Export it again.")
    parent = row.otlp_parent or row.parent_span_id or row.parent_id
    parent = parent or (row.references[0].span_id if row.references else None)
    attributes = _attributes(row)
    status = row.status.code or row.status.status_code if isinstance(row.status, Status) else row.status
    failed = status in _ERROR_CODES or attributes.get("otel.status_code") == "ERROR" or attributes.get("error") is True
    input_tokens = _count(attributes, "input_tokens", "prompt_tokens")
    cached = _count(attributes, "cache_read.input_tokens", "cache_read_input_tokens") or 0
    written = _count(attributes, "cache_creation.input_tokens", "cache_creation_input_tokens") or 0
    if input_tokens is not None and cached + written > input_tokens:  # Anthropic's own count leaves both out.
        input_tokens = min(MAX_TOKENS, input_tokens + cached + written)
    start_ns, end_ns = _times(row)
    output_tokens, name = _count(attributes, "output_tokens", "completion_tokens"), row.name or row.jaeger_name or ""
    return Span(
        trace, own, parent, name, start_ns, end_ns, failed, attributes, input_tokens, output_tokens, cached, file, line
    )


def _times(row: SpanRow) -> tuple[int, int]:
    start, end = row.otlp_start_ns, row.otlp_end_ns
    if row.start_time and row.end_time:
        start, end = unix_ns(row.start_time), unix_ns(row.end_time)
    elif row.jaeger_start_us is not None:
        start = int(row.jaeger_start_us) * _NS_PER_US
        end = start + int(row.duration_us or 0) * _NS_PER_US
    elif start is None:
        start, end = row.start_time_unix_nano, row.end_time_unix_nano
    if start is None or end is None or end > MAX_TIME_NS:
        raise RowError("its start or its end is missing, or out of range. Export it again once it has ended.")
    return int(start), int(max(start, end))


def _attributes(row: SpanRow) -> dict[str, Any]:
    given = row.attributes or row.tags or {}
    pairs = given.items() if isinstance(given, dict) else ((attribute.key, attribute.value) for attribute in given)
    attributes = {}
    for key, raw in pairs:
        if key.startswith(_KEPT_ATTRIBUTES) and is_given(raw):
            try:
                value = msgspec.json.decode(raw)
                attributes[key] = _plain(value) if isinstance(row.attributes, list) else value
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                raise explain(error, raw) from None
            except (AttributeError, KeyError, TypeError):
                raise RowError(f"the value of {key[:80]!r} is not in OTLP's form. Export it again.") from None
    return attributes


def _plain(value: Any) -> Any:
    """OTLP wraps each value in an object whose one key is its type."""
    if not isinstance(value, dict):
        return value
    kind = next((kind for kind in value if value[kind] is not None), "")
    inner: Any = value.get(kind)
    if kind.startswith("array"):
        return [_plain(item) for item in inner.get("values", ())]
    if kind.startswith("kvlist"):
        return {item["key"]: _plain(item.get("value")) for item in inner.get("values", ())}
    return inner


def _count(attributes: dict[str, Any], *names: str) -> int | None:
    for name in names:
        if (value := attributes.get(f"gen_ai.usage.{name}")) is not None:
            try:
                count: int = msgspec.convert(value, Tokens, strict=False)
            except msgspec.ValidationError:
                raise RowError(
                    f"gen_ai.usage.{name} is {value!r:.40}. Make it a whole number from 0 to {MAX_TOKENS:,}."
                ) from None
            return count
    return None
