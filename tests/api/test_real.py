"""Adapters and configs that people really saved, on their real bases."""

import shutil

import peft
import pytest
import torch
import transformers as tf

import adapterctl
from adapterctl.adapters import settings
from tests.support.files import ROOT, read_json
from tests.support.zoo import distance

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTERS = {
    "gpt2-checkpoint": ("gpt2", tf.AutoModelForCausalLM, 1e-4),
    "gpt2-tigrinya": ("gpt2", tf.AutoModelForCausalLM, 1e-4),
    "gpt2-seqcls": ("gpt2", tf.AutoModelForSequenceClassification, 1e-4),
    "roberta-seqcls-checkpoint": ("roberta-base", tf.AutoModelForSequenceClassification, 1e-4),
    "smollm2-ticket-router-nf4": (SMOLLM, tf.AutoModelForCausalLM, 0.05),  # In bfloat16.
}
REFUSED = {
    "19": "learned tokens",
    "23": "BD-LoRA",
    "24": "KaSA",
    "28": "OSF",
    "34": "learned tokens",
    "36": "BEFT",
    "37": "learned tokens",
}


def test_no_shared_adapter_is_left_out(shared):
    assert {path.name for path in (shared / "adapters").iterdir()} == ADAPTERS.keys()


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_merges_verifies_and_unmerges(name, shared, hub_model, tmp_path, out):
    base, kind, tolerance = ADAPTERS[name]
    folder, base = shared / "adapters" / name, hub_model(base)
    result = adapterctl.merge(folder, out)
    assert adapterctl.verify(out).passed
    assert adapterctl.unmerge(out, tmp_path / "base").fingerprint == result.base_fingerprint
    merged = kind.from_pretrained(out, dtype=torch.float32)
    model = kind.from_pretrained(base, dtype=torch.float32, num_labels=merged.config.num_labels)
    text = "Ticket: Hi, this is Oz. My pillow (order 562) is the wrong colour.\nRoute:"
    inputs = tf.AutoTokenizer.from_pretrained(out)(text, return_tensors="pt")
    with torch.no_grad():
        unadapted = model(**inputs).logits
        attached = peft.PeftModel.from_pretrained(model, folder).eval()(**inputs).logits
        assert (
            distance(merged(**inputs).logits, attached) < tolerance < distance(unadapted, attached)
        )
    shutil.rmtree(tmp_path)


def test_each_config_is_understood_or_refused_for_a_true_reason(shared):
    paths = sorted((shared / "configs").iterdir())
    assert len(paths) > len(REFUSED)
    for path in paths:
        config, number = read_json(path), path.name[:2]
        if number == "04":
            with pytest.raises(adapterctl.InputError, match=r"model's config\.json"):
                settings.validate(config, path.name)
            continue
        settings.validate(config, path.name)
        found = settings.obstacles(config)
        assert [REFUSED[number] in reason for reason in found] == [True] * (number in REFUSED)


def test_the_example_is_small_and_only_its_true_merge_verifies(hub_model, tmp_path, out):
    example = ROOT / "examples" / "alert-parser"
    assert sum(path.stat().st_size for path in example.iterdir()) < 1_000_000
    hub_model(SMOLLM)
    adapterctl.merge(example, out, weights=[0.5])
    with pytest.raises(adapterctl.VerificationError, match="50% of the adapter's effect"):
        adapterctl.verify(out, adapters=example)
    shutil.rmtree(tmp_path)
