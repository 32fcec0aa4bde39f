"""QLoRA merges, against PEFT on a base that transformers and bitsandbytes quantised."""

import copy
import functools
import json
import shutil
import tempfile
from pathlib import Path

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers as tf
from peft.utils.integrations import dequantize_module_weight

import adapterctl
from tests.support.files import (
    Matrices,
    assert_unmerges,
    contents,
    edit_json,
    read_json,
    tensors_of,
)
from tests.support.zoo import Tiny, Trained, distance, shake

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
FORMATS = {
    "nf4": NF4,
    "nf4-single": NF4 | {"bnb_4bit_use_double_quant": False},
    "fp4": NF4 | {"bnb_4bit_quant_type": "fp4"},
    "bf16-storage": NF4 | {"bnb_4bit_quant_storage": "bfloat16"},
    "partly": NF4 | {"llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]},
    "fp32-storage": NF4 | {"bnb_4bit_quant_storage": "float32"},
    "int8": {"load_in_8bit": True},
}
HEAD_TOO = {"head": NF4 | {"llm_int8_skip_modules": ["model.layers.0.mlp"]}}
WIDE = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 32}
SIZES = {"llama": WIDE, "qwen2": WIDE, "mixtral": WIDE, "gpt2": {"n_embd": 128}}


def load(base, folder, settings=None, model_class=None, **options):
    options |= {"quantization_config": tf.BitsAndBytesConfig(**settings)} if settings else {}
    model = (model_class or base.model_class).from_pretrained(folder, device_map="cpu", **options)
    for module in model.modules():  # Or the first forward pass may repack the weights.
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False
    return model.eval()


def weights(model):
    """Each linear layer's weight as bitsandbytes decodes it, as (out, in)."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    return {f"{n}.weight": dequantize_module_weight(m).detach().float() for n, m in layers.items()}


@functools.cache
def saved(root, family, form, dtype, **save):
    """A base, and the folder of its quantised form. Each is made once, for tests to copy."""
    folder = Path(tempfile.mkdtemp(prefix="qlora-", dir=root))
    base = Tiny(family, folder / "base", dtype, **SIZES.get(family, {}))
    load(base, base.folder, (FORMATS | HEAD_TOO)[form]).save_pretrained(
        folder / "packed", save_original_format=False, **save
    )
    return base, folder / "packed"


class Qlora:
    def __init__(self, folder, family="llama", form="nf4", dtype=torch.float32, **save):
        self.root, self.settings = folder, (FORMATS | HEAD_TOO)[form]
        base, packed = saved(folder.parent, family, form, dtype, **save)
        self.base, self.packed = copy.copy(base), shutil.copytree(packed, folder / "packed")
        self.base.folder = shutil.copytree(base.folder, folder / "base")

    def train(self, size=0.05, model=None, **lora):
        family = self.base.family
        lora = {"r": 4, "target_modules": family.targets, "task_type": family.task} | lora
        model = model or load(self.base, self.base.folder, self.settings)
        attached = peft.get_peft_model(model, peft.LoraConfig(**lora)).eval()
        shake([p for p in attached.parameters() if p.requires_grad], size, seed=1)
        attached.save_pretrained(self.root / "adapter")
        return Trained(self.root / "adapter", self.base.logits(attached), type(model))


def kept(before, after, adapter):
    """By the definition, on the weights that transformers loads."""
    factors, along, wanted = tensors_of(adapter), 0, 0
    for name in before:
        key = "base_model.model." + name.replace(".weight", ".lora_A.weight")
        if key in factors:
            update = 2 * factors[key.replace("lora_A", "lora_B")] @ factors[key]
            along += ((after[name] - before[name]) * update).sum()
            wanted += update.square().sum()
    return float(along / wanted)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "mixtral", "t5"])
def test_either_base_dequantises_to_what_training_saw(family, tmp_path, out):
    qlora = Qlora(tmp_path, family)
    trained = qlora.train()
    result = adapterctl.merge(trained.folder, out, base=qlora.packed)
    adapterctl.merge(trained.folder, tmp_path / "streamed", dequantize=True)
    assert "decoded" in result.notes[0]
    assert ("converted" in result.tensors) == (family != "gpt2")  # All of GPT-2's are updated.
    for folder in (out, tmp_path / "streamed"):
        qlora.base.assert_behaves_like(folder, trained)
        assert "quantization_config" not in read_json(folder / "config.json")
        assert adapterctl.verify(folder).distance < 1e-3
    adapterctl.merge(trained.folder, tmp_path / "original")
    assert (
        distance(qlora.base.logits(qlora.base.load(tmp_path / "original")), trained.logits) > 1e-2
    )


@pytest.mark.parametrize("form", FORMATS)
def test_unmerging_a_dequantised_merge_gives_the_decoded_weights(form, tmp_path, out):
    qlora = Qlora(tmp_path, form=form, dtype=torch.bfloat16, max_shard_size="60KB")
    adapter = qlora.train().folder
    adapterctl.merge(adapter, out, base=qlora.packed)
    assert adapterctl.unmerge(out, tmp_path / "decoded").dequantized
    wanted = weights(load(qlora.base, qlora.packed))
    found = weights(qlora.base.load(tmp_path / "decoded"))
    assert all(torch.equal(found[name], wanted[name].bfloat16().float()) for name in wanted)
    shutil.rmtree(qlora.packed)
    assert adapterctl.verify(out).passed


@pytest.mark.parametrize(
    ("form", "flags"),
    [
        ("nf4", {"dequantize": True}),
        ("nf4-single", {"trained_on": "nf4", "double_quant": False}),
        ("fp4", {"dequantize": True, "quant_type": "fp4"}),
        ("int8", {"trained_on": "int8"}),
    ],
)
def test_quantising_in_the_stream_equals_loading_quantised(form, flags, tmp_path, out):
    qlora = Qlora(tmp_path, form=form, dtype=torch.bfloat16)
    adapter = qlora.train().folder
    adapterctl.merge(adapter, out, **flags)
    adapterctl.merge(adapter, tmp_path / "stored", base=qlora.packed)
    streamed, stored = tensors_of(out), tensors_of(tmp_path / "stored")
    assert streamed.keys() == stored.keys()
    assert all((streamed[name] == stored[name]).float().mean() > 0.999 for name in stored)
    assert adapterctl.verify(out).passed


@pytest.mark.parametrize("options", [{}, {"dtype": "bf16"}, {"max_shard_size": "100KB"}], ids=str)
def test_a_base_in_pickled_shards_dequantises(options, tmp_path, out):
    qlora = Qlora(tmp_path)
    adapter, tensors = qlora.train().folder, tensors_of(qlora.base.folder)
    pickled = shutil.copytree(qlora.base.folder, tmp_path / "pickled")
    (pickled / "model.safetensors").unlink()
    homes = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(tensors)}
    for file in set(homes.values()):
        torch.save({name: t for name, t in tensors.items() if homes[name] == file}, pickled / file)
    index = {"metadata": {"origin": "pickled"}, "weight_map": homes}
    (pickled / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    adapterctl.merge(adapter, out, base=pickled, dequantize=True, **options)
    assert read_json(out / "model.safetensors.index.json")["metadata"]["origin"] == "pickled"
    assert adapterctl.verify(out).passed
    if "dtype" not in options:
        adapterctl.unmerge(out, tmp_path / "decoded")
        found = weights(qlora.base.load(tmp_path / "decoded"))
        wanted = weights(load(qlora.base, qlora.packed))
        assert all(found[name].allclose(wanted[name], atol=1e-6) for name in wanted)


@pytest.mark.parametrize("form", FORMATS)
def test_a_requantised_merge_loads_keeps_the_update_and_unmerges(form, tmp_path, out):
    qlora = Qlora(tmp_path, form=form, dtype=torch.bfloat16, max_shard_size="60KB")
    adapter = qlora.train(size=0.002 if form == "int8" else 0.01).folder
    result = adapterctl.merge(adapter, out, base=qlora.packed, requantize=True, rounding="unbiased")
    before, after = (weights(load(qlora.base, folder)) for folder in (qlora.packed, out))
    assert result.kept == pytest.approx(kept(before, after, adapter), abs=0.01)
    assert result.kept > 0.95
    old, new = tensors_of(qlora.packed), tensors_of(out)
    untouched = [name for name in old if "k_proj" in name or "norm" in name]
    assert all(
        torch.equal(old[n].view(-1).view(torch.uint8), new[n].view(-1).view(torch.uint8))
        for n in untouched
    )
    assert contents(out)["config.json"] == contents(qlora.packed)["config.json"]
    assert adapterctl.verify(out).passed
    assert_unmerges(out, qlora.packed)


@pytest.mark.parametrize("double", [True, False])
@pytest.mark.parametrize("size", [0.001, 0.01, 0.1, 1.0])
def test_by_default_updates_of_any_size_survive(size, double, tmp_path, out):
    base = Matrices(tmp_path / "base", shapes=((2048, 2048), (127, 333)))
    base.adapter(tmp_path / "adapter", size)
    result = adapterctl.merge(tmp_path / "adapter", out, requantize=True, double_quant=double)
    assert result.rounding == ("nearest" if size == 1 else "unbiased")
    assert 0.97 <= result.kept <= 1.02
    assert result.undo_bytes is None


def test_unbiased_rounding_takes_new_scales_for_a_large_update(tmp_path, out):
    qlora = Qlora(tmp_path)
    adapter = qlora.train(size=0.2).folder
    result = adapterctl.merge(adapter, out, base=qlora.packed, requantize=True, rounding="unbiased")
    assert result.kept == pytest.approx(1, abs=0.01)
    assert_unmerges(out, qlora.packed)


@pytest.mark.parametrize(
    ("form", "size"), [("nf4", 0.003), ("nf4-single", 0.003), ("fp4", 0.03), ("int8", 0.003)]
)
def test_fresh_scales_keep_the_update_verify_and_unmerge(form, size, tmp_path, out):
    qlora = Qlora(tmp_path, form=form, dtype=torch.bfloat16)
    adapter, usual = qlora.train(size=size).folder, tmp_path / "usual"
    flags = {"base": qlora.packed, "requantize": True, "rounding": "unbiased"}
    result = adapterctl.merge(adapter, out, fresh_scales=True, **flags)
    adapterctl.merge(adapter, usual, **flags)
    before, after = (weights(load(qlora.base, folder)) for folder in (qlora.packed, out))
    assert result.kept == pytest.approx(kept(before, after, adapter), abs=0.01)
    assert result.kept == pytest.approx(1, abs=0.1)
    old, new, reused = map(tensors_of, (qlora.packed, out, usual))
    scales = [name for name in old if name.endswith((".absmax", ".SCB"))]
    moved = {name for name in scales if not old[name].equal(new[name])}
    assert moved == {name for name in scales if name.split(".")[4] in qlora.base.family.targets}
    assert any(old[name].equal(reused[name]) for name in moved)
    fresh, plain = (read_json(f / ".adapterctl" / "receipt.json")["settings"] for f in (out, usual))
    assert "fresh_scales" not in plain
    assert fresh == plain | {"fresh_scales": True}
    assert adapterctl.verify(out).passed
    assert_unmerges(out, qlora.packed)


def test_nearest_is_pefts_merge_and_verify_fails_both(tmp_path, out):
    qlora = Qlora(tmp_path, form="nf4-single")
    adapter = qlora.train(size=0.005).folder
    theirs = peft.PeftModel.from_pretrained(
        load(qlora.base, qlora.packed), adapter
    ).merge_and_unload()
    theirs.save_pretrained(tmp_path / "theirs", save_original_format=False)
    result = adapterctl.merge(adapter, out, base=qlora.packed, requantize=True, rounding="nearest")
    assert any("survived" in note for note in result.notes)
    wanted = tensors_of(tmp_path / "theirs")
    assert all(
        t.allclose(wanted[name]) for name, t in tensors_of(out).items() if "state" not in name
    )
    for folder, base in ((out, qlora.packed), (tmp_path / "theirs", qlora.base.folder)):
        with pytest.raises(adapterctl.VerificationError, match="of the adapter's effect"):
            adapterctl.verify(folder, adapters=adapter, base=base)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "flags", [{}, {"quant_type": "int8"}, {"block_size": 128}, {"dequantize": False}], ids=str
)
def test_a_16_bit_base_requantises_to_a_checkpoint_that_loads(family, flags, tmp_path, out):
    qlora = Qlora(tmp_path, family)
    trained = qlora.train(size=0.1)
    flags = flags | {"trained_on": "nf4"} if "quant_type" in flags else flags
    adapterctl.merge(trained.folder, out, requantize=True, max_shard_size="100KB", **flags)
    merged, bare = (qlora.base.logits(load(qlora.base, f)) for f in (out, qlora.packed))
    assert distance(merged, trained.logits) < 0.6 * distance(bare, trained.logits)
    assert adapterctl.verify(out).passed


@pytest.mark.parametrize("form", ["nf4", "partly"])
@pytest.mark.parametrize("requantize", [False, True])
def test_dora_and_a_new_head(requantize, form, tmp_path, out):
    qlora = Qlora(tmp_path, form=form)
    kind, settings = tf.LlamaForSequenceClassification, dict(qlora.settings)
    if form == "partly":
        settings["llm_int8_skip_modules"] = [*settings["llm_int8_skip_modules"], "score"]
    model = load(qlora.base, qlora.base.folder, settings, kind, num_labels=3)
    trained = qlora.train(model=model, use_dora=True, task_type="SEQ_CLS")
    adapterctl.merge(trained.folder, out, base=qlora.packed, requantize=requantize)
    found = qlora.base.logits(load(qlora.base, out, model_class=kind))
    assert distance(found, trained.logits) < (0.5 if requantize else 1e-4)
    assert adapterctl.verify(out).passed
    if requantize:
        assert_unmerges(out, qlora.packed)


@pytest.mark.parametrize("skips", [[], ["sc"]], ids=str)
def test_a_new_head_joins_a_list_of_skipped_modules_that_misses_it(skips, tmp_path, out):
    qlora, kind = Qlora(tmp_path), tf.LlamaForSequenceClassification
    model = load(qlora.base, qlora.base.folder, NF4, kind, num_labels=3)
    adapter = qlora.train(model=model, task_type="SEQ_CLS").folder
    declared = read_json(path := qlora.packed / "config.json")["quantization_config"]
    edit_json(path, quantization_config=declared | {"llm_int8_skip_modules": skips})
    adapterctl.merge(adapter, out, base=qlora.packed, requantize=True)
    trained = tensors_of(adapter)["base_model.model.score.weight"]
    assert type(head := load(qlora.base, out, model_class=kind).score) is torch.nn.Linear
    assert torch.equal(head.weight, trained)


def test_no_byte_depends_on_the_thread_count(tmp_path):
    adapter = Qlora(tmp_path).train(size=0.005).folder
    for threads in (1, 4):
        adapterctl.merge(adapter, tmp_path / str(threads), requantize=True, threads=threads)
    assert contents(tmp_path / "1") == contents(tmp_path / "4")


CARD = (
    "## Training\r\n- load_in_8bit: False\r\n- load_in_4bit: True\r\n- bnb_4bit_quant_type: fp4\r\n"
)
AXOLOTL = (
    "base_model: org/base\nadapter: qlora\n# load_in_8bit: true\nload_in_4bit: true  # QLoRA\n"
)


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("README.md", CARD, "FP4 (block 64, single)"),
        ("README.md", f"```yaml\n{AXOLOTL}```", "NF4 (block 64, double)"),
        ("qlora.yml", "\ufeff" + AXOLOTL, "NF4 (block 64, double)"),
        ("lora.yaml", "base_model: org/base\nadapter: lora\nload_in_8bit: true", "int8"),
        ("lora.yaml", "base_model: org/base\nadapter: lora\n", None),
        ("qlora.yaml", "base_model: org/base\nadapter: qlora\n", "NF4 (block 64, double)"),
        ("trl.yaml", "load_in_4bit: true", "NF4 (block 64, single)"),
        ("README.md", CARD + "- llm_int8_skip_modules: ['lm_head']", "FP4 (block 64, single)"),
        ("config.json", json.dumps({"quantization_config": NF4}), "NF4 (block 64, double)"),
        (
            "adapterctl.json",
            '{"trained_on": {"kind": "nf4", "block_size": 128}}',
            "NF4 (block 128, double)",
        ),
    ],
)
def test_the_default_follows_what_the_trainer_recorded(name, text, wanted, adapter, out):
    (adapter / name).write_text(text)
    result = adapterctl.merge(adapter, out, dry_run=True)
    assert result.trained_on == wanted
    assert wanted is None or name in result.notes[0]
    assert "Assumed" not in " ".join(result.notes)
    assert adapterctl.merge(adapter, out, dry_run=True, dequantize=False).trained_on is None


@pytest.mark.parametrize("rounding", ["nearest", "unbiased"])
def test_the_zeros_of_decoded_weights_need_no_corrections(rounding, adapter, out):
    result = adapterctl.merge(adapter, out, dequantize=True, rounding=rounding)
    assert result.corrections_bytes < 0.02 * (out / "model.safetensors").stat().st_size


def test_with_no_record_it_prints_the_assumption(adapter, out):
    (adapter / "README.md").write_text("def load(\n    load_in_4bit: bool = True,\n)")
    assert "--trained-on nf4" in adapterctl.merge(adapter, out).notes[0]


@pytest.mark.parametrize(
    "flags",
    [
        {"block_size": 64},
        {"trained_on": "int8", "block_size": 128},
        {"trained_on": "nf4", "quant_type": "fp4"},
        {"dequantize": True, "block_size": 100},
        {"requantize": True, "dtype": "fp16"},
        {"dequantize": True, "fresh_scales": True},
    ],
    ids=str,
)
def test_senseless_flags(flags, adapter, out):
    with pytest.raises(adapterctl.UsageError):
        adapterctl.merge(adapter, out, **flags)


@pytest.mark.parametrize(
    "flags",
    [{"double_quant": False}, {"block_size": 32}, {"block_size": 256}, {"quant_type": "fp4"}],
    ids=str,
)
def test_another_output_format_keeps_the_update_and_the_training_format(flags, adapter, out):
    (adapter / "qlora.yml").write_text(AXOLOTL)
    result = adapterctl.merge(adapter, out, requantize=True, weights=[20], **flags)
    assert result.trained_on == "NF4 (block 64, double)" != result.quantized
    assert result.kept == pytest.approx(1, abs=0.03)


def test_quantising_never_erases_an_earlier_merge_unasked(matrices, adapter, tmp_path, out):
    matrices.adapter(tmp_path / "second", seed=2)
    (tmp_path / "second" / "qlora.yml").write_text(AXOLOTL)
    adapterctl.merge(adapter, out, dequantize=True)
    with pytest.raises(adapterctl.RefusedError, match="would erase"):
        adapterctl.merge(tmp_path / "second", tmp_path / "both", base=out)


def test_lora_on_a_quantised_head(tmp_path, out):
    qlora = Qlora(tmp_path, "qwen2", form="head")
    trained = qlora.train(target_modules=["q_proj", "lm_head"])
    adapterctl.merge(trained.folder, out, base=qlora.packed)
    qlora.base.assert_behaves_like(out, trained)
    assert adapterctl.verify(out).passed


def test_a_quantised_base_has_no_original_weights(tmp_path, out):
    qlora = Qlora(tmp_path)
    with pytest.raises(adapterctl.InputError, match="16-bit original"):
        adapterctl.merge(qlora.train().folder, out, base=qlora.packed, dequantize=False)


def test_the_ticket_router_keeps_its_task_in_four_bits(shared, hub_model, tmp_path):
    hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = (shared / "eval" / "ticket_router.jsonl").read_text().splitlines()[:8]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    found = adapterctl.compare_bases(
        shared / "adapters" / "smollm2-ticket-router-nf4",
        data=tmp_path / "rows.jsonl",
        double_quant=False,
    )
    by_name = {candidate.name: candidate for candidate in found.candidates}
    default, nearest = by_name["quantised, unbiased"], by_name["quantised, nearest code"]
    assert default.kept >= 0.97
    assert default.task_loss <= 0.01 < 4 < nearest.task_loss
    assert default.kl <= 0.12
    assert by_name["quantised, unbiased, fresh scales"].task_loss <= 0.01
    assert by_name["quantised, GPTQ-style error feedback"].task_loss > 0.5
    assert found.recommended == "--dequantize"
