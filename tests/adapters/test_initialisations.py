import peft
import pytest
import torch

import adapterctl
from tests.support.files import edit_json
from tests.support.zoo import Trained, shake


def test_randomised_pissa_needs_and_uses_its_initial_adapter(llama, tmp_path, out):
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj", "up_proj"], init_lora_weights="pissa_niter_1"
    )
    attached = peft.get_peft_model(llama.load(), config).eval()
    attached.save_pretrained(tmp_path / "initial")
    shake([p for p in attached.parameters() if p.requires_grad], 0.05, seed=1)
    attached.save_pretrained(tmp_path / "adapter")
    trained = Trained(tmp_path / "adapter", llama.logits(attached), llama.model_class)
    with pytest.raises(adapterctl.InputError, match="--initial-adapter"):
        adapterctl.merge(trained.folder, out)
    llama.assert_merges(trained, out, initial_adapter=tmp_path / "initial")


def test_dora_on_top_of_olora(llama, tmp_path, out):
    llama.assert_merges(
        llama.train(tmp_path / "adapter", init_lora_weights="olora", use_dora=True), out
    )


@pytest.mark.parametrize(
    ("start", "way_out"),
    [("loftq", "--base"), ("corda", "--initial-adapter"), ("lora_ga", "--initial-adapter")],
)
def test_a_start_that_cannot_be_recomputed_names_the_way_out(start, way_out, adapter, out):
    edit_json(adapter / "adapter_config.json", init_lora_weights=start)
    with pytest.raises(adapterctl.InputError, match=way_out):
        adapterctl.merge(adapter, out)


def test_a_pruned_adalora_keeps_the_scale_that_it_trained_with(llama, tmp_path, out):
    config = peft.AdaLoraConfig(init_r=4, total_step=10, lora_alpha=40, target_modules=["q_proj"])
    attached = peft.get_peft_model(llama.load(), config).eval()
    shake([p for p in attached.parameters() if p.requires_grad], 0.2, seed=1)
    masks = iter([[True, False, True, False], [False] * 4])
    kept = {
        name: next(masks)
        for name, _ in attached.base_model.model.named_parameters()
        if "lora_E" in name
    }
    for name, mask in kept.items():
        attached.base_model.model.get_parameter(name).data *= torch.tensor(mask)[:, None]
    logits = llama.logits(attached)
    attached.peft_config["default"].rank_pattern = kept
    attached.save_pretrained(tmp_path / "adapter")
    llama.assert_merges(Trained(tmp_path / "adapter", logits, llama.model_class), out)
