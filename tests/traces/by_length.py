"""Looks at requests by their prompt lengths, for formats whose ids are made up."""

from tests.support.traces import MS, shared_blocks


def links(trace):
    """Each request by its prompt length, with (parent's prompt length, relation, delay in s) for each edge."""
    length = {request.id: request.input_length for request in trace.graph.requests}
    return {
        r.input_length: sorted((length[e.parent], e.relation, e.delay_ns / MS / 1000) for e in r.edges)
        for r in trace.graph.requests
    }


def shared(trace, *lengths):
    ids = {request.input_length: request.id for request in trace.graph.requests}
    return shared_blocks(trace, *(ids[length] for length in lengths)) * trace.graph.prompts.block_tokens
