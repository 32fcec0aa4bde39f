"""The rows of --compare-bases, and the error feedback that only it runs."""

import shlex
from pydoc_data.topics import topics

import pytest
import tokenizers
import torch
import transformers as tf
from bitsandbytes import functional

import adapterctl
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.cli.merge import command
from adapterctl.data.rows import Example
from adapterctl.runtime import feedback
from adapterctl.runtime.comparing import calibration_tokens
from adapterctl.runtime.scoring import Scorer
from tests.merging.quantised.test_qlora import Qlora
from tests.support.files import read_json
from tests.support.zoo import IDS, VOCABULARY

SINGLE = Scheme("nf4", double=False)
SCHEMES = [SINGLE, Scheme("nf4"), Scheme("fp4", 32, double=False), Scheme("int8")]
MANUAL = " ".join(topics.values()).split()


def nearest(weight, scheme):
    if scheme.kind == "int8":
        return functional.int8_vectorwise_dequant(*functional.int8_vectorwise_quant(weight)[:2])
    options = {"blocksize": scheme.block_size, "compress_statistics": scheme.double}
    packed = functional.quantize_4bit(weight.contiguous(), quant_type=scheme.kind, **options)
    return functional.dequantize_4bit(*packed)


def layer(columns=160):
    """A weight whose blocks cross its rows, and correlated inputs of which one is always zero."""
    torch.manual_seed(0)
    inputs = torch.randn(400, columns) + torch.randn(400, 12) @ torch.randn(12, columns)
    inputs[:, 5] = 0
    return torch.randn(48, columns), inputs


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_uncorrelated_inputs_leave_bitsandbytes_nearest_codes(scheme):
    weight, _ = layer()
    weight[2:4] = 0
    found = feedback.rounded(weight, torch.eye(160), scheme, torch.float32)
    same = found.isclose(nearest(weight, scheme), atol=1e-6).float().mean()
    # bitsandbytes picks its codes before it quantises the scales.
    assert same > (0.97 if scheme.double else 0.999)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_error_feedback_lowers_the_error_of_a_layers_output(scheme):
    weight, inputs = layer()
    found = feedback.rounded(weight, inputs.T @ inputs, scheme, torch.float32)
    ours, theirs = (((w - weight) @ inputs.T).norm() for w in (found, nearest(weight, scheme)))
    assert ours < 0.6 * theirs


def test_error_feedback_is_gptqs_recurrence_on_the_inverse_hessian():
    weight, inputs = layer()
    hessian = inputs.T @ inputs
    damped = hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(160)
    inverse, wanted = damped.inverse(), weight.double()
    gaps = wanted.abs().amax(1) / 127
    for at in range(160):
        error = wanted[:, at] - (wanted[:, at] / gaps).round().clamp(-127, 127) * gaps
        shares = inverse[at] / inverse[at, at]
        wanted -= error.outer(shares)
        inverse -= inverse[:, at].outer(shares)
    found = feedback.rounded(weight, hessian, Scheme("int8"), torch.float32)
    assert found.double().isclose(wanted, atol=1e-5).float().mean() > 0.98


@pytest.mark.parametrize(
    ("family", "reached"),
    [("qwen2", "model.layers.1.mlp.up_proj"), ("gpt2", "transformer.h.1.mlp.c_fc")],
)
def test_only_the_named_weights_are_rounded_and_kept_is_theirs(family, reached, tiny):
    model, names = (
        tiny(family).load(tie_word_embeddings=False),
        [f"{reached}.weight", "lm_head.weight"],
    )
    merged = {name: value.clone() for name, value in model.state_dict().items()}
    old = {name: merged[name] + 0.01 * torch.randn(merged[name].shape) for name in names}
    before = {name: Tensor.of(value.numpy()) for name, value in old.items()}
    with torch.no_grad():
        kept = feedback.requantise(model, before, IDS, SINGLE, torch.float32)
    new = model.state_dict()
    assert [name for name in new if not new[name].equal(merged[name])] == names
    assert new["lm_head.weight"].allclose(nearest(merged["lm_head.weight"], SINGLE))
    rounded = new[names[0]].T if family == "gpt2" else new[names[0]]
    assert max(len(block.unique()) for block in rounded.reshape(-1, 64)) <= 16
    moved, update = (torch.cat([(w[n] - old[n]).flatten() for n in names]) for w in (new, merged))
    assert kept == pytest.approx(float(moved @ update / (update @ update)), abs=1e-4)


def test_calibration_shares_no_passage_with_the_text_that_kl_is_measured_on():
    numbers = {word: number for number, word in enumerate(dict.fromkeys(MANUAL))}

    def passages(tokens):
        return {tuple(run) for run in torch.as_tensor(tokens).flatten().unfold(0, 32, 1).tolist()}

    found = calibration_tokens(lambda text: {"input_ids": [numbers[w] for w in text.split()]})
    assert not passages(found) & passages([numbers[word] for word in MANUAL[:768]])


def test_rows_scored_together_have_the_loss_of_each_alone(llama):
    class Letters:
        eos_token_id = 2

        def __call__(self, text, add_special_tokens=True):
            return {"input_ids": [3 + ord(letter) % 60 for letter in text]}

    rows = [("a prompt", " yes"), ("", "only text here"), ("a prompt ", "yes"), ("b", " no")]
    model, total, count = llama.load(), 0, 0
    with torch.no_grad():
        found = Scorer(Letters(), [Example(*row) for row in rows], 64).score(model).loss
        for prompt, completion in rows:
            ids = torch.tensor([[*Letters()(prompt + completion)["input_ids"], 2]])
            labels = ids.clone()
            labels[0, : max(len(prompt), 1)] = -100
            scored = int((labels >= 0).sum())
            total, count = total + scored * float(model(ids, labels=labels).loss), count + scored
    assert found == pytest.approx(total / count, rel=1e-5)


def test_each_rows_flags_make_that_merge_and_error_feedback_has_none(tmp_path):
    qlora = Qlora(tmp_path)
    adapter = qlora.train(size=0.005).folder
    words = list(dict.fromkeys(MANUAL))[:VOCABULARY]
    lookup = tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, words[0])
    (
        tokenizer := tokenizers.Tokenizer(lookup)
    ).pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(adapter)
    found = adapterctl.compare_bases(adapter, base=qlora.packed)
    _, _, *merges, gptq = found.candidates
    assert (gptq.flags, gptq.quantized) == (None, True)
    assert 0 < gptq.kept < 0.9
    assert found.recommended == "--dequantize"
    assert "unbiased" in found.recommended_quantized
    assert len({row.kept for row in merges}) == 4
    for number, row in enumerate(merges):
        line = [
            adapter,
            "--base",
            qlora.packed,
            "-o",
            tmp_path / str(number),
            *shlex.split(row.flags),
        ]
        command.main(list(map(str, line)), standalone_mode=False)
        receipt = read_json(tmp_path / str(number) / ".adapterctl" / "receipt.json")
        assert receipt["results"]["kept"] == pytest.approx(row.kept, abs=1e-4)
