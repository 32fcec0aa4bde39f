"""Each kind of candidate is scored as PEFT runs it, against the base that it was trained on."""

import shutil

import bitsandbytes.functional as bnb
import numpy as np
import peft
import pytest
import torch
import transformers

import adapterctl
from adapterctl.runtime import networks
from tests.support.files import edit_json
from tests.support.language import (
    plain_logprobs,
    plain_total,
    questions,
    save_tokenizer,
    text_task,
    write_suite,
)
from tests.support.zoo import VOCABULARY, shake

ROWS = questions(6)
ENDING = text_task(text=None, prompt="{question}:", completion=" {text}", max_drop=99)
CAUSAL = {"task_type": "CAUSAL_LM"}
TARGETS = CAUSAL | {"target_modules": ["q_proj", "down_proj"]}
VIRTUAL = CAUSAL | {"num_virtual_tokens": 3}
METHODS = {
    "lora": peft.LoraConfig(**TARGETS, use_rslora=True, alpha_pattern={"q_proj": 3}),
    "lora with a bias": peft.LoraConfig(**TARGETS, lora_bias=True),
    "dora": peft.LoraConfig(**TARGETS, use_dora=True),
    "tied head": peft.LoraConfig(**CAUSAL, target_modules=["lm_head"]),
    "embedding": peft.LoraConfig(**CAUSAL, target_modules=["embed_tokens"]),
    "saved head": peft.LoraConfig(**TARGETS, modules_to_save=["lm_head"]),
    "ia3": peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"]),
    "loha": peft.LoHaConfig(**TARGETS),
    "alora": peft.LoraConfig(
        **CAUSAL, target_modules=["v_proj", "lm_head"], alora_invocation_tokens=[42]
    ),
    "layer norms": peft.LNTuningConfig(**CAUSAL),
    "prompt": peft.PromptTuningConfig(**VIRTUAL),
    "p-tuning": peft.PromptEncoderConfig(**VIRTUAL, encoder_hidden_size=8),
    "prefix": peft.PrefixTuningConfig(**VIRTUAL),
}


@pytest.fixture
def suite(tmp_path):
    return write_suite(tmp_path, ENDING, rows=ROWS)


def pairs(tokenizer):
    for row in ROWS:
        context = tokenizer.encode(f"{row['question']}:")
        yield context, tokenizer.encode(f"{row['question']}: {row['text']}")[len(context) :]


def assert_scores_as(model, tokenizer, suite, reference=None, **options):
    (task,) = adapterctl.eval_run(reference, suite=suite, per_item=True, **options).tasks
    wanted = [plain_total(model, *pair) for pair in pairs(tokenizer)]
    np.testing.assert_allclose([row["loglikelihood"] for row in task.per_item], wanted, atol=1e-3)
    return task.metrics


@pytest.mark.parametrize("method", METHODS)
def test_every_method_scores_as_peft_runs_it(method, base, suite, tmp_path, loads, monkeypatch):
    monkeypatch.setattr(networks, "_LOGITS_AT_A_TIME", 50 * VOCABULARY)
    folder = base.train(tmp_path / "adapter", METHODS[method], size=0.3).folder
    attached = peft.PeftModel.from_pretrained(base.load(), folder)
    ours = assert_scores_as(attached, base.tokenizer, suite, folder)
    bare = assert_scores_as(base.load(), base.tokenizer, suite, base=base.folder)
    assert abs(ours["loglikelihood"] - bare["loglikelihood"]) > 0.01
    assert loads == [base.folder]


@pytest.mark.parametrize("method", ["lora", "prompt", "prefix"])
def test_every_kind_of_method_writes_as_peft_runs_it(method, base, tmp_path):
    folder = base.train(tmp_path / "adapter", METHODS[method], size=0.3).folder
    attached, rows = peft.PeftModel.from_pretrained(base.load(), folder), []
    for row in ROWS:
        tokens = base.tokenizer(row["question"], return_tensors="pt")
        written = attached.generate(**tokens, max_new_tokens=4)[0, tokens.input_ids.shape[1] :]
        text = base.tokenizer.decode(written, skip_special_tokens=True)
        rows += [row | {"answer": f"so: 1, then #### ,{text}"}] * bool(text.strip())
    task = {"name": "writing", "kind": "generate", "data": "rows.jsonl", "prompt": "{question}"}
    task |= {"max_tokens": 4, "answer_extract": "(?s)#### (.*)", "ignore": ","}
    found = adapterctl.eval_run(folder, suite=write_suite(tmp_path, task, rows=rows))
    assert found.tasks[0].metrics == {"exact_match": 1}


def test_kl_is_near_the_exact_one_and_never_above_it(base, harsh, suite):
    models = base.load(), peft.PeftModel.from_pretrained(base.load(), harsh)
    p, q = (torch.cat([plain_logprobs(m, *pair) for pair in pairs(base.tokenizer)]) for m in models)
    exact = float((p.exp() * (p - q)).sum(-1).mean())
    head = p.topk(16).indices
    p, q = (
        torch.cat([s, 1 - s.sum(-1, True)], -1) for s in (x.exp().gather(1, head) for x in (p, q))
    )
    found = adapterctl.eval_run(harsh, suite=suite).tasks[0].metrics["kl"]
    assert found == pytest.approx(float((p * (p / q).log()).sum(-1).mean()), rel=1e-3)
    assert found < exact


def test_an_adapter_with_new_tokens_uses_its_tokenizer_and_leaves_the_base_its_own(
    base, suite, tmp_path
):
    tokenizer, model = save_tokenizer(tmp_path / "adapter"), base.load()
    tokenizer.add_tokens(["cat", "tree"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    shake([model.lm_head.weight], 0.1, seed=2)
    base.train(tmp_path / "adapter", model=model, save={"save_embedding_layers": True})
    assert "kl" not in assert_scores_as(model, tokenizer, suite, tmp_path / "adapter")
    assert_scores_as(base.load(), base.tokenizer, suite, base=base.folder)


def test_a_qlora_adapter_and_its_baseline_run_on_the_4_bit_base(base, gentle, suite, tmp_path):
    model = base.load()
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            packed = bnb.quantize_4bit(layer.weight.data, blocksize=64, quant_type="nf4")
            layer.weight.data = bnb.dequantize_4bit(*packed)
    folder = shutil.copytree(gentle, tmp_path / "qlora")
    (folder / "README.md").write_text("- load_in_4bit: True\n- bnb_4bit_use_double_quant: False\n")
    flags = {"trained_on": "nf4", "double_quant": False}
    bare = assert_scores_as(model, base.tokenizer, suite, base=base.folder, **flags)
    assert_scores_as(peft.PeftModel.from_pretrained(model, gentle), base.tokenizer, suite, folder)
    (task,) = adapterctl.gate(folder, suite=suite).tasks
    assert task.baseline == bare["bits_per_byte"]
    assert task.baseline != adapterctl.gate(gentle, suite=suite).tasks[0].baseline

    adapterctl.merge(folder, tmp_path / "packed", requantize=True, rounding="unbiased")
    assert adapterctl.gate(tmp_path / "packed", suite=suite).tasks[0].baseline == task.baseline


def test_a_merged_folder_is_traced_to_its_adapter_and_base(base, harsh, suite, tmp_path, out):
    copy = shutil.copytree(base.folder, tmp_path / "base")
    merged = adapterctl.merge(harsh, out, base=copy)
    shutil.rmtree(copy)  # So it has to come from the undo data.
    found, attached = adapterctl.gate(out, suite=suite), adapterctl.gate(harsh, suite=suite)
    assert (found.digest, found.sources) == (merged.fingerprint, [attached.digest])
    assert found.base_fingerprint == attached.base_fingerprint
    assert found.tasks[0].interval == pytest.approx(attached.tasks[0].interval, abs=1e-4)

    edit_json(out / "config.json", rms_norm_eps=0.1)
    with pytest.raises(adapterctl.RefusedError, match="does not match its receipt"):
        adapterctl.gate(out, suite=suite)


def test_what_cannot_be_scored_says_why_before_a_model_is_loaded(
    tiny, base, suite, tmp_path, loads
):
    classifier = base.load(model_class=transformers.LlamaForSequenceClassification)
    base.train(tmp_path / "classifier", model=classifier, task_type="SEQ_CLS")
    base.train(tmp_path / "strange")
    edit_json(tmp_path / "strange" / "adapter_config.json", use_magic=True)
    for folder, cause in {
        tiny("vit").train(tmp_path / "vit").folder: "protect ALIAS --suite",
        tiny("t5").train(tmp_path / "t5").folder: "not a causal language model",
        tmp_path / "classifier": "not a causal language model",
        tiny("qwen2").train(tmp_path / "mute").folder: "has no tokenizer",
        tmp_path / "strange": "--ignore-field use_magic",
        base.folder: "a whole model, not an adapter",
    }.items():
        with pytest.raises(adapterctl.InputError, match=cause):
            adapterctl.gate(folder, suite=suite)
    assert not loads


def test_a_row_that_does_not_fit_or_adds_no_token_is_named(gentle, tmp_path):
    for text, cause in (
        ("ab" * 90, r"line 2 needs \d+ tokens"),
        ("x", "line 2: 'x' adds no token"),
    ):
        rows = [{"question": "a", "text": "b"}, {"question": "a", "text": text}]
        suite = write_suite(tmp_path, ENDING | {"completion": "{text}"}, rows=rows)
        with pytest.raises(adapterctl.InputError, match=cause):
            adapterctl.gate(gentle, suite=suite)


def test_a_device_that_is_not_there_is_named(gentle, suite):
    with pytest.raises(adapterctl.InputError, match="no device cuda:99"):
        adapterctl.gate(gentle, suite=suite, device="cuda:99")
    with pytest.raises(adapterctl.UsageError, match="not a device"):
        adapterctl.gate(gentle, suite=suite, device="gpu")
