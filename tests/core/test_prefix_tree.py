from fractions import Fraction
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from graphcore.tree_builder import TreeBuilder, resample

prompts = st.lists(
    st.tuples(st.lists(st.integers(0, 2), min_size=1, max_size=7), st.booleans()), min_size=1, max_size=9
)


def packed(lists, block_tokens=4):
    builder = TreeBuilder()
    root = builder.new_scope("")
    return builder.pack(block_tokens, [builder.extend(root, ids, partial=partial) for ids, partial in lists])


def leading(first, second):
    return max(n for n in range(min(len(first), len(second)) + 1) if first[:n] == second[:n])


def blocks(tree, index):
    return [number for span in tree.path(index) for number in tree.block_numbers(*span)]


@given(prompts)
def test_prompts_keep_their_ids_and_share_exactly_their_leading_blocks(lists):
    tree = packed(lists)
    for index, (ids, _) in enumerate(lists):
        assert [tree.ids[number] for number in blocks(tree, index)] == ids
    for a, b in combinations(range(len(lists)), 2):
        assert len(set(blocks(tree, a)) & set(blocks(tree, b))) == leading(lists[a][0], lists[b][0])


@given(prompts, st.sampled_from([(1, 2), (1, 1), (Fraction(1, 2), 2), (3, 4)]))
def test_resampling_keeps_the_shared_share_of_each_pair(lists, change):
    scale, block_tokens = change
    lengths = [int(4 * len(ids) * scale) for ids, _ in lists]
    tree = resample(packed(lists), block_tokens, Fraction(scale), lengths)
    for a, b in combinations(range(len(lists)), 2):
        shared_tokens = len(set(blocks(tree, a)) & set(blocks(tree, b))) * block_tokens
        assert shared_tokens == leading(lists[a][0], lists[b][0]) * 4 * scale


def test_a_conversation_that_rewrites_its_end_still_has_short_paths():
    tree = packed([([*range(turn), 10_000 + turn], False) for turn in range(1, 500)])
    assert max(len(tree.path(index)) for index in range(499)) == 2
