"""The record: one line of records.jsonl, the same for both drivers."""

from typing import Literal

from msgspec import Struct

from graphcore.graph import Request

Status = Literal["ok", "error", "timeout", "cancelled", "skipped", "unreplayable"]
Gate = Literal["admission", "backoff", "floor", "dispatch", "completion"]
Phase = Literal["warmup", "measured", "drain"]

FAILURES: frozenset[Status] = frozenset({"error", "timeout"})
LEAD_GATES: tuple[Gate, ...] = ("admission", "backoff")


class Record(Struct, gc=False):
    """The engine fills in the identity and the deadline, and a driver the rest."""

    request_id: str
    play_id: str
    session_id: str
    lane: int | None = None
    status: Status = "cancelled"  # Success needs proof.
    error: str | None = None
    due_perf_ns: int | None = None
    gate: Gate | None = None
    gated_by: str | None = None
    start_perf_ns: int | None = None
    first_token_perf_ns: int | None = None
    last_token_perf_ns: int | None = None
    last_event_perf_ns: int | None = None
    end_perf_ns: int | None = None
    input_length: int | None = None
    output_length: int | None = None
    usage_prompt_tokens: int | None = None
    usage_completion_tokens: int | None = None
    usage_cached_tokens: int | None = None
    streamed_tokens: int | None = None
    length_mismatch: bool | None = None
    replica: int | None = None
    parent_truncated: bool | None = None
    phase: Phase | None = None
    # Only a live run knows these.
    body_sha256: str | None = None
    http_status: int | None = None
    connect_ns: int | None = None
    stream_chunks: int | None = None
    client_stall_ns: int | None = None
    retry_after_ns: int | None = None
    """Set if the server turned the request away: the wait that it asked for, or 0 if it named none."""
    # Only the batching model knows these. The five token counts add up to the prompt.
    queued_ns: int | None = None
    requeued_ns: int | None = None
    preemptions: int | None = None
    device_hit_tokens: int | None = None
    host_hit_tokens: int | None = None
    unseen_tokens: int | None = None
    evicted_tokens: int | None = None
    other_replica_tokens: int | None = None
    # Only separate prefill and decode pools have these. `replica` is then the one that decoded.
    prefill_replica: int | None = None
    transfer_ns: int | None = None
    transferred_tokens: int | None = None


def new_record(request: Request, play_id: str, lane: int | None) -> Record:
    record = Record(request.id, play_id, request.session_id, lane)
    record.input_length = request.input_length
    record.output_length = request.output_length
    if request.frozen:
        record.parent_truncated = request.frozen.parent_truncated
    return record
