import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from rollwise.model import attention
from rollwise.model.packing import pack

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12).map(tuple), min_size=1, max_size=7)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SEQUENCES)
def test_a_pack_holds_each_distinct_prefix_once(sequences):
    packed = pack(sequences)
    assert len(packed.tokens) == len({ids[: end + 1] for ids in sequences for end in range(len(ids))})
    for ids, path in zip(sequences, packed.paths, strict=True):
        assert tuple(packed.tokens[path]) == ids
        assert list(packed.positions[path]) == list(range(len(ids)))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(SEQUENCES, st.sampled_from([None, 1, 4]), st.sampled_from([1, 9, 192]))
def test_attention_over_a_pack_is_that_of_each_sequence_alone(sequences, window, block_tokens):
    packed = pack(sequences)
    query, key, value = (torch.randn(1, heads, len(packed.tokens), 8) for heads in (4, 2, 2))
    usual, attention.BLOCK_TOKENS = attention.BLOCK_TOKENS, block_tokens
    try:
        output = attention.TreeAttention(packed, query.device)(query, key, value, 0.3, window)
    finally:
        attention.BLOCK_TOKENS = usual
    for path in packed.paths:
        distance = torch.arange(len(path))[:, None] - torch.arange(len(path))
        mask = (distance >= 0) & (distance < (window or 99))
        own = (each[:, :, path] for each in (query, key, value))
        torch.testing.assert_close(
            output[:, :, path], scaled_dot_product_attention(*own, mask, scale=0.3, enable_gqa=True)
        )
