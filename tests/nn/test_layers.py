"""Mixed batches, bottlenecks, prompts and prefixes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from adapterctl import nn
from tests.support.zoo import IDS, shake

RANKS = (1, 4, None, 64, 4)


def mixed_layer(width):
    torch.manual_seed(0)
    adapters = [r and (torch.randn(r, width), torch.randn(24, r), 1 / r) for r in RANKS]
    return nn.MultiLoRALinear(torch.nn.Linear(width, 24), adapters), adapters


@given(
    st.lists(st.integers(nn.NO_ADAPTER, len(RANKS) - 1), min_size=1, max_size=12),
    st.sampled_from([(), (1,), (3,), (2, 3)]),
    st.sampled_from([8, 2048]),
)
def test_each_row_of_a_mixed_batch_equals_its_adapter_alone(ids, middle, width):
    layer, adapters = mixed_layer(width)
    x = torch.randn(len(ids), *middle, width)
    for row, number, found in zip(x, ids, layer(x, torch.tensor(ids)), strict=True):
        weight = layer.base.weight.double()
        if number != nn.NO_ADAPTER and (factors := adapters[number]):
            weight = weight + factors[2] * factors[1].double() @ factors[0].double()
        wanted = row.double() @ weight.T + layer.base.bias
        torch.testing.assert_close(found.double(), wanted, atol=1e-3, rtol=1e-4)


def test_rows_are_grouped_when_they_share_adapters_and_gathered_when_they_do_not():
    layer, _ = mixed_layer(2048)
    layer.select([1, 4])
    assert layer.row_down.shape == (2, 4, 2048)
    layer.select([3] * 8)
    assert layer.row_down is None


@pytest.mark.parametrize(
    ("ids", "fault"), [([0, 5], "no adapter 5"), ([0], "2 rows for 1"), (None, "2 rows for 0")]
)
def test_wrong_ids_are_errors(ids, fault):
    with pytest.raises(ValueError, match=fault):
        mixed_layer(8)[0](torch.randn(2, 8), ids)


def test_factors_of_unequal_rank_are_an_error():
    with pytest.raises(ValueError, match=r"not \(2, 8\) and \(8, 3\)"):
        nn.MultiLoRALinear(torch.nn.Linear(8, 8), [(torch.ones(2, 8), torch.ones(8, 3), 1)])


def test_loading_a_state_replaces_the_factors_that_were_selected():
    layer, x = mixed_layer(8)[0], torch.randn(2, 8)
    layer.select([1, 4])
    layer.load_state_dict(layer.state_dict() | {"up": torch.zeros_like(layer.up)})
    assert torch.equal(layer(x), layer.base(x))


def test_a_bottleneck_starts_as_the_identity_and_then_follows_its_formula():
    sublayer, x = torch.nn.Linear(8, 8), torch.randn(2, 3, 8)
    adapted = nn.AdaptedSublayer(sublayer, adapter := nn.BottleneckAdapter(8, 2))
    hidden = sublayer(x)
    assert torch.equal(adapted(x), hidden)
    shake(adapter.parameters(), 0.5, seed=0)
    inner = hidden @ adapter.down.weight.T + adapter.down.bias
    inner = inner * (1 + torch.erf(inner / 2**0.5)) / 2
    torch.testing.assert_close(adapted(x), hidden + inner @ adapter.up.weight.T + adapter.up.bias)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "gpt_neox", "gpt_oss", "llava"])
def test_bottlenecks_go_in_each_block_and_alone_get_gradients(family, tiny):
    base = tiny(family)
    adapters = nn.apply_bottlenecks(model := base.load(), 4)
    assert len(adapters) == 2 * 2
    assert torch.equal(base.logits(model), base.logits(base.load()))
    model(IDS).logits.sum().backward()
    learning = {p for p in model.parameters() if p.grad is not None}
    assert learning == {p for adapter in adapters.values() for p in adapter.parameters()}


def test_a_learned_prompt_starts_as_its_tokens_and_alone_gets_gradients(llama):
    model = llama.load().requires_grad_(False)
    prompt = nn.PromptTuning(model.get_input_embeddings(), 4, IDS[0, :4].tolist())
    logits = model(inputs_embeds=prompt(IDS[:, 4:])).logits
    assert torch.equal(logits, llama.logits(model))
    logits.sum().backward()
    assert [name for name, p in prompt.named_parameters() if p.grad is not None] == ["prompt"]


def heads(tokens=6):
    torch.manual_seed(0)
    return torch.randn(2, 4, tokens, 8), torch.randn(2, 2, tokens, 8), torch.randn(2, 2, tokens, 8)


def test_an_empty_prefix_equals_causal_attention():
    wanted = scaled_dot_product_attention(*heads(), is_causal=True, enable_gqa=True)
    empty = nn.PrefixKV(1, 2, 8, 0)(0)
    torch.testing.assert_close(nn.attention_with_prefix(*heads(), *empty), wanted)


def test_a_prefix_acts_as_earlier_tokens_would_for_every_query():
    query, key, value = heads(9)
    wanted = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    for first in (3, 8):  # A whole row, and a step of decoding.
        real = (query[:, :, first:], key[:, :, 3:], value[:, :, 3:])
        found = nn.attention_with_prefix(*real, key[:, :, :3], value[:, :, :3])
        torch.testing.assert_close(found, wanted[:, :, first:])


@pytest.mark.parametrize("changed", range(1, 6))
def test_later_tokens_never_change_earlier_outputs(changed):
    prefix, tensors = nn.PrefixKV(3, 2, 8, 4)(1, rows=2), heads()
    before = nn.attention_with_prefix(*tensors, *prefix)
    for tensor in tensors:
        tensor[:, :, changed:] += 1
    after = nn.attention_with_prefix(*tensors, *prefix)
    assert torch.equal(after[:, :, :changed], before[:, :, :changed])
    assert not torch.allclose(after[:, :, changed], before[:, :, changed])
