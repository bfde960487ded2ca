"""Applied Compute workloads: a play to a line, as the lengths and tool latencies of its turns."""

from collections.abc import Sequence

from dagreplay.support.field_types import PromptTokens, Seconds, Tokens
from dagreplay.traces.assembly import Draft, DraftPlay, assemble
from dagreplay.traces.files import TraceFile
from dagreplay.traces.formats.mooncake import UNKNOWN_MODEL
from dagreplay.traces.reading import Reading, RowError
from dagreplay.traces.schema import RowDecoder, Schema
from graphcore.graph import Edge, Graph, Request
from graphcore.limits import MAX_TOKENS
from graphcore.tree_builder import TreeBuilder
from graphcore.units import s_to_ns

BLOCK_TOKENS = 64


class WorkloadRow(Schema):
    num_turns: Tokens
    input_prompt_length: PromptTokens
    final_assistant_response_length: Tokens
    assistant_response_length: list[Tokens]
    tool_call_output_length: list[Tokens]
    tool_call_latency: list[Seconds]


def read(files: Sequence[TraceFile], reading: Reading) -> Graph:
    decode = RowDecoder(WorkloadRow, reading.note)

    def parse(text: str) -> WorkloadRow:
        row = decode(text)
        for name in ("assistant_response_length", "tool_call_output_length", "tool_call_latency"):
            if (count := len(getattr(row, name))) != row.num_turns:
                raise RowError(f"{name} has {count} items, but num_turns is {row.num_turns}. Correct one of them.")
        if row.input_prompt_length + sum(row.assistant_response_length + row.tool_call_output_length) > MAX_TOKENS:
            raise RowError(f"the last prompt would be over {MAX_TOKENS:,} tokens. Check the lengths.")
        return row

    scope = reading.next_scope()
    builder = TreeBuilder()
    plays: list[DraftPlay] = []
    for file, line, row in reading.each_play(files, parse):
        play_id = f"{scope}play:{len(plays)}"
        prompts = [row.input_prompt_length]
        for reply, tool_output in zip(row.assistant_response_length, row.tool_call_output_length, strict=True):
            prompts.append(prompts[-1] + reply + tool_output)
        replies = [*row.assistant_response_length, row.final_assistant_response_length]
        # Each prompt is the start of the last one.
        whole = builder.extend(builder.new_scope(f"{play_id}:"), [0] * -(-prompts[-1] // BLOCK_TOKENS))
        drafts = []
        for turn, (tokens, reply) in enumerate(zip(prompts, replies, strict=True)):
            latencies_s = row.tool_call_latency[turn - 1 : turn] if turn else []
            edges = tuple(Edge(f"{play_id}:{turn - 1}", "completion", s_to_ns(s), "sequence") for s in latencies_s)
            request = Request(
                f"{play_id}:{turn}",
                play_id,
                UNKNOWN_MODEL,
                tokens,
                reply,
                0,
                edges,
                reply_tokens=replies[turn - 1] if turn else 0,
            )
            history = builder.truncate(whole, tokens // BLOCK_TOKENS)
            drafts.append(Draft(request, builder.extend_private(history, int(tokens % BLOCK_TOKENS > 0)), file, line))
        plays.append((play_id, drafts))
        reading.pauses.update((draft.request.id, "tool") for draft in drafts[1:])
    return assemble(files, plays, builder, BLOCK_TOKENS)
