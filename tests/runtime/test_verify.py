import shutil

import peft
import pytest
import torch

import adapterctl
from tests.support.files import edit_json, edit_tensors, layer, tensors_of
from tests.support.zoo import Tiny


def peft_merge(base, adapter, folder, dtype, strength=1.0):
    attached = peft.PeftModel.from_pretrained(base.load(), adapter)
    for module in attached.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scale_layer(strength) if strength else module.lora_B[
                "default"
            ].weight.data.zero_()
    attached.merge_and_unload().to(dtype).save_pretrained(folder)


def failure(folder, **options):
    with pytest.raises(adapterctl.VerificationError) as caught:
        adapterctl.verify(folder, **options)
    return caught.value.result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("size", [0.008, 0.1], ids=["faint", "strong"])
def test_another_tools_merge_passes_only_at_full_strength(dtype, size, tmp_path, out):
    base = Tiny("llama", tmp_path / "base", dtype)
    adapter = base.train(tmp_path / "adapter", size=size).folder
    peft_merge(base, adapter, out, dtype)
    result = adapterctl.verify(out, adapters=adapter, base=base.folder)
    assert result.distance < result.floor
    for strength in (0, 0.5, 2):
        peft_merge(base, adapter, wrong := tmp_path / str(strength), dtype, strength)
        found = failure(wrong, adapters=adapter, base=base.folder)
        assert found.strength == pytest.approx(strength, abs=0.15)


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"undo": False}], ids=str)
def test_an_update_far_below_one_step_passes_when_rounded_without_bias(options, tmp_path, out):
    base = Tiny("llama", tmp_path / "base", torch.bfloat16)
    adapter = base.train(tmp_path / "adapter", size=0.0003).folder
    result = adapterctl.merge(adapter, out, **options)
    assert result.rounding == ("nearest" if "dtype" in options else "unbiased")
    assert adapterctl.verify(out).strength == pytest.approx(1, abs=0.15)
    assert failure(base.folder, adapters=adapter).strength == 0


def test_a_narrowed_merge_passes(llama, tmp_path, out):
    adapterctl.merge(llama.train(tmp_path / "adapter").folder, out, dtype="bfloat16")
    assert adapterctl.verify(out).strength == pytest.approx(1, abs=0.02)


def test_one_skipped_module_is_named(llama, tmp_path, out):
    adapter = llama.train(tmp_path / "adapter").folder
    peft_merge(llama, adapter, out, torch.float32)
    name = f"{layer(1)}.weight"
    edit_tensors(
        out / "model.safetensors", lambda t: t.update({name: tensors_of(llama.folder)[name]})
    )
    assert layer(1) in failure(out, adapters=adapter).problems[0]


def test_a_vision_tower_that_text_never_reaches_is_still_checked(tiny, tmp_path):
    base = tiny("llava")
    adapter = base.train(tmp_path / "adapter", target_modules=r".*vision_tower.*\.q_proj").folder
    assert failure(base.folder, adapters=adapter).strength == 0


def test_pefts_own_merge_of_a_tied_head_fails(llama, tmp_path, out):
    adapter = llama.train(tmp_path / "adapter", target_modules=["lm_head"]).folder
    peft_merge(llama, adapter, out, torch.float32)
    assert "further from the attached adapter" in failure(out, adapters=adapter).problems[-1]


def test_a_changed_setting_fails_though_the_weights_are_right(llama, tmp_path, out):
    adapter = llama.train(tmp_path / "adapter").folder
    peft_merge(llama, adapter, out, torch.float32)
    edit_json(out / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 10.0})
    assert failure(out, adapters=adapter).strength == pytest.approx(1, abs=1e-3)


def test_weighted_loras_match_pefts_own_combination(llama, tmp_path, out):
    folders = [llama.train(tmp_path / name, seed=n, r=n).folder for n, name in ((2, "a"), (3, "b"))]
    attached = peft.PeftModel.from_pretrained(llama.load(), folders[0], adapter_name="a")
    attached.load_adapter(folders[1], "b")
    attached.add_weighted_adapter(["a", "b"], [0.5, -1.0], "sum", combination_type="cat")
    attached.set_adapter("sum")
    adapterctl.merge(folders, out, weights=[0.5, -1])
    assert llama.logits(llama.load(out)).allclose(llama.logits(attached), atol=1e-5)
    assert adapterctl.verify(out).passed
    assert not failure(out, adapters=folders, weights=[0.5, 1]).passed


def test_a_weighted_mix_of_methods_verifies(tiny, tmp_path, out):
    base = tiny("qwen2")
    ia3 = peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])
    folders = [
        base.train(tmp_path / "dora", use_dora=True, trainable_token_indices=[5]).folder,
        base.train(tmp_path / "ia3", ia3).folder,
        base.train(
            tmp_path / "loha", peft.LoHaConfig(r=2, alpha=40, target_modules=["o_proj"])
        ).folder,
        base.train(tmp_path / "norms", modules_to_save=["norm"], seed=4).folder,
    ]
    adapterctl.merge(folders, out, weights=[0.5, -1, 2, 0.3])
    assert adapterctl.verify(out).distance < 1e-3


def test_it_needs_nothing_but_the_folder(tmp_path, out):
    base = Tiny("llama", tmp_path / "base")
    adapterctl.merge(base.train(tmp_path / "adapter").folder, out)
    shutil.rmtree(base.folder)
    shutil.rmtree(tmp_path / "adapter")
    assert adapterctl.verify(out).distance < 1e-3


def test_another_base_is_refused(llama, tiny, tmp_path, out):
    adapterctl.merge(llama.train(tmp_path / "adapter").folder, out)
    with pytest.raises(adapterctl.RefusedError, match="not the base"):
        adapterctl.verify(out, base=tiny("qwen3").folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", ".adapterctl/undo.data"])
@pytest.mark.parametrize("at", [20, -1])
def test_one_flipped_bit_fails_the_digests(name, at, adapter, out):
    adapterctl.merge(adapter, out)
    data = bytearray((out / name).read_bytes())
    data[at] ^= 1
    (out / name).write_bytes(data)
    assert failure(out, quick=True).problems == [f"{name} has changed since it was written."]


def test_an_added_file_fails_only_if_a_loader_would_use_it(adapter, out):
    adapterctl.merge(adapter, out)
    (out / "README.md").write_text("A card.")
    assert adapterctl.verify(out, quick=True).passed
    shutil.copy(adapter / "adapter_config.json", out)
    (out / "generation_config.json").write_text('{"eos_token_id": 7}')
    added = [problem.split()[0] for problem in failure(out, quick=True).problems]
    assert sorted(added) == ["adapter_config.json", "generation_config.json"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 99}, "Upgrade adapterctl"),
        ({"files": {"../secret": "0"}}, "outside its folder"),
        ({"adapters": [{"digest": 5}]}, "damaged"),
    ],
)
def test_a_receipt_that_cannot_be_trusted(change, cause, adapter, out):
    adapterctl.merge(adapter, out)
    edit_json(out / ".adapterctl" / "receipt.json", **change)
    with pytest.raises(adapterctl.InputError, match=cause):
        adapterctl.verify(out, quick=True)
