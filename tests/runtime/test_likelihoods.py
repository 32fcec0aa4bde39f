import random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from adapterctl.runtime import batching, likelihoods, networks
from adapterctl.runtime.likelihoods import Request
from adapterctl.runtime.networks import PACKING_FAMILIES, Network
from tests.support.language import plain_logprobs
from tests.support.zoo import FAMILIES, VOCABULARY, shake

WINDOW = {"sliding_window": 12}
EXPERTS = {"num_experts": 3, "num_local_experts": 3, "num_experts_per_tok": 2}
SMALL_EXPERTS = EXPERTS | {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
QUIRKS = {
    "cohere": {"logit_scale": 0.3},
    "gemma2": WINDOW | {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOW,
    "gpt_oss": WINDOW | EXPERTS,
    "granite": {"logits_scaling": 3.0},
    "mistral": WINDOW,
    "mixtral": EXPERTS,
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 12},
    "qwen2": WINDOW | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen2_moe": SMALL_EXPERTS,
    "qwen3_moe": SMALL_EXPERTS,
    "starcoder2": WINDOW,
}
OTHERS = {
    "bloom": {},  # ALiBi
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 16},
}


def build(family):
    settings = FAMILIES["qwen2"].settings | (QUIRKS | OTHERS).get(family, {})
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    shake(model.parameters(), 0.2, seed=0)
    return model


def branching_requests():
    """Prompts with a preamble in common, each with choices; some shorter than a window."""
    generator = random.Random(0)

    def tokens(most):
        return generator.choices(range(3, VOCABULARY), k=generator.randint(1, most))

    prompts = [[5, 6, *tokens(most)] for most in (2, 4, 5, 25, 25)]
    requests = [Request(prompt, tokens(most)) for prompt in prompts for most in (1, 1, 5)]
    return [*requests, requests[2], Request([5], [6])]


def assert_matches_plain_passes(model, requests):
    with torch.no_grad():
        found = likelihoods.score(Network(model), requests, others=3)
    plain = [plain_logprobs(model, r.context, r.continuation) for r in requests]
    totals = [p[range(len(p)), r.continuation].sum() for p, r in zip(plain, requests, strict=True)]
    np.testing.assert_allclose(found.totals, totals, atol=1e-4)
    np.testing.assert_allclose(found.of_others, torch.cat(plain).topk(3).values, atol=1e-4)
    assert found.greedy.tolist() == [
        p.argmax(-1).tolist() == r.continuation for p, r in zip(plain, requests, strict=True)
    ]


@pytest.mark.parametrize("family", [*PACKING_FAMILIES, *OTHERS])
def test_scores_are_those_of_plain_forward_passes(family, monkeypatch):
    monkeypatch.setattr(networks, "_LOGITS_AT_A_TIME", 7 * VOCABULARY)
    model, requests = build(family), branching_requests()
    batches = Network(model).batches([r.context + r.continuation for r in requests])
    assert any(batch.visible is not None for batch in batches) == (family in PACKING_FAMILIES)
    assert not Network(model).looks_ahead()
    assert_matches_plain_passes(model, requests)


def test_an_encoder_with_a_causal_head_is_found_out():
    assert Network(build("roberta")).looks_ahead()


def test_a_prompt_is_encoded_once_and_logits_come_only_where_scored_in_bounded_chunks(monkeypatch):
    model, seen = build("llama"), {"tokens": [], "logits": []}
    model.model.embed_tokens.register_forward_hook(lambda *a: seen["tokens"].append(a[2].shape[1]))
    model.lm_head.register_forward_hook(lambda *a: seen["logits"].append(a[2].shape[1]))
    requests = [Request(list(range(3, 43)), [first, 9, 9]) for first in (4, 5, 6, 7)]
    with torch.no_grad():
        likelihoods.score(Network(model), requests)
        assert seen == {"tokens": [40 + 4 * 2], "logits": [1 + 4 * 2]}
        monkeypatch.setattr(networks, "_LOGITS_AT_A_TIME", 4 * VOCABULARY)
        likelihoods.score(Network(model), requests)
    assert seen["logits"][1:] == [4, 4, 1]


def test_a_model_that_names_no_head_is_still_scored(monkeypatch):
    model = build("opt")
    monkeypatch.setattr(model, "get_output_embeddings", lambda: None)
    assert_matches_plain_passes(model, branching_requests())


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12),
    st.integers(1, 20),
)
def test_in_any_batch_a_token_sees_its_own_sequence_and_no_other(sequences, width):
    for lay_out in (batching.packs, batching.rows):
        placed = []
        for batch in lay_out(dict(enumerate(sequences)), width):
            placed += batch.places
            for number, path in batch.places.items():
                assert batch.tokens.flat[path].tolist() == sequences[number]
                if batch.visible is None:
                    assert (path % batch.tokens.shape[1]).tolist() == list(range(len(path)))
                    continue
                for depth, place in enumerate(path):
                    assert batch.positions[place] == depth
                    assert batch.visible[place].nonzero()[0].tolist() == list(path[: depth + 1])
        assert sorted(placed) == list(range(len(sequences)))
