import copy
import math

import peft
import pytest
import torch
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

import adapterctl
from adapterctl import nn
from tests.support.zoo import distance, shake

KINDS = ["linear", "conv1d", "square conv1d", "4-bit"]


def base_layer(kind, dtype=torch.float32):
    torch.manual_seed(0)
    if kind == "4-bit":
        from bitsandbytes.nn import Linear4bit

        return Linear4bit(64, 32, quant_type="nf4").to("cpu").eval()
    layer = torch.nn.Linear(64, 32) if kind == "linear" else Conv1D(64 if " " in kind else 32, 64)
    shake(layer.parameters(), 0.05, seed=0)
    return layer.to(dtype)


def trained(base, **options):
    layer = nn.LoRALinear(base, 4, 6, **options)
    shake(layer.parameters(recurse=False), 0.05, seed=1)
    return layer


def rows(dtype=torch.float32):
    return torch.randn(3, 5, 64, generator=torch.Generator().manual_seed(2)).to(dtype)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_it_starts_as_the_identity_and_only_the_adapter_gets_gradients(kind, dora):
    layer = nn.LoRALinear(base := base_layer(kind), 4, 8, dropout=0.5, dora=dora).train()
    output = layer(rows())
    assert torch.equal(output, base(rows()))
    assert 0.9 / 8 < layer.lora_A.abs().max() <= 1 / 8  # Kaiming's bound for 64 inputs.
    output.square().sum().backward()
    learning = {name for name, p in layer.named_parameters() if p.grad is not None}
    assert learning == {"lora_A", "lora_B", *["lora_magnitude_vector"] * dora}


@pytest.mark.parametrize(("rslora", "scale"), [(False, 6 / 4), (True, 6 / math.sqrt(4))])
def test_gradients_match_the_closed_form(rslora, scale):
    layer = trained(base_layer("linear", torch.float64), rslora=rslora)
    x, upstream = rows(torch.float64)[0].requires_grad_(), torch.randn(5, 32, dtype=torch.float64)
    layer(x).backward(upstream)
    down, up = layer.lora_A, layer.lora_B
    torch.testing.assert_close(up.grad, scale * upstream.T @ x @ down.T)
    torch.testing.assert_close(down.grad, scale * up.T @ upstream.T @ x)
    torch.testing.assert_close(x.grad, upstream @ (layer.base.weight + scale * up @ down))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("kind", ["linear", "4-bit"])
def test_under_autocast_it_gives_its_bases_type_and_shape(kind, dora):
    layer = trained(base_layer(kind), dora=dora)
    for x in (rows(), rows()[0, 0], rows().transpose(0, 1)):
        with torch.autocast("cpu"):
            found, bare = layer(x), layer.base(x)
        assert (found.dtype, found.shape) == (bare.dtype, bare.shape)


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_falls_where_it_does_in_peft(dora, out):
    ours = torch.nn.Sequential(trained(base_layer("linear"), dropout=0.5, dora=dora))
    nn.save_lora(ours, out)
    bare = torch.nn.Sequential(base_layer("linear"))
    results = []
    for model in (ours, peft.PeftModel.from_pretrained(bare, out, is_trainable=True)):
        torch.manual_seed(3)
        (y := model.train()(rows())).square().sum().backward()
        results.append([y, *(p.grad for p in model.parameters() if p.requires_grad)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_trained_head_is_not_left_out_in_silence(out):
    model = nn.apply_lora(own_model(), 4, 8, ["0"])
    model[1].requires_grad_(True)
    with pytest.raises(ValueError, match=r"but not these trainable parameters: 1\.1\.weight"):
        nn.save_lora(model, out)
    assert (out / "adapter_model.safetensors").exists()


def test_the_forward_pass_never_forms_the_whole_update():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        trained(base_layer("linear"))(rows())
    assert counter.get_total_flops() == 2 * 15 * (64 * 32 + 4 * (64 + 32))


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_merged_layer_computes_the_same_with_its_base_alone(kind, dora):
    layer = trained(base := base_layer(kind), dora=dora).eval()
    bare, attached, delta = base(rows()), layer(rows()), layer.delta_weight()
    layer.merge()
    layer.merge()
    torch.testing.assert_close(layer.base(rows()), attached)
    torch.testing.assert_close(layer(rows()), attached)
    assert torch.equal(layer.delta_weight(), delta)
    assert distance(bare, attached.detach()) > 0.01
    layer.unmerge()
    assert layer.base is base
    assert torch.equal(base(rows()), bare)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_merge_rounds_once_and_any_number_of_them_is_undone_exactly(dtype):
    layer = trained(base_layer("linear", dtype))
    before = layer.base.weight.clone()
    wanted = (before.float() + (1.5 * layer.lora_B) @ layer.lora_A).to(dtype)
    for _ in range(50):
        with torch.autocast("cpu"):
            layer.merge()
        assert torch.equal(layer.base.weight, wanted)
        layer.unmerge()
        layer.unmerge()
    assert torch.equal(layer.base.weight.view(torch.uint8), before.view(torch.uint8))


def test_merging_into_a_tied_head_leaves_the_embedding_alone(llama):
    model = nn.apply_lora(llama.load(), 4, 8, ["lm_head"])
    shake([model.lm_head.lora_B], 0.05, seed=0)
    attached = llama.logits(model)
    model.lm_head.merge()
    assert distance(llama.logits(model), attached) < 1e-5
    model.double()
    model.lm_head.unmerge()
    assert model.lm_head.base.weight is model.model.embed_tokens.weight
    assert distance(llama.logits(model), attached) < 1e-5


def test_a_merged_layer_saves_loads_and_copies_without_doubling_its_update():
    model = torch.nn.Sequential(trained(base_layer("linear")))
    wanted = model(rows())
    model[0].merge()
    other = torch.nn.Sequential(nn.LoRALinear(torch.nn.Linear(64, 32), 4, 6))
    other[0].merge()
    other.load_state_dict(model.state_dict())
    assert model[0].merged
    assert torch.equal(other(rows()), wanted)
    (twin := copy.deepcopy(model))[0].unmerge()
    assert torch.equal(twin(rows()), wanted)


def own_model():
    """It uses one layer twice, and its "0" is also the end of a name that is not a layer's."""
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(64, 64))
    block.nf = 64  # As in Conv1D, which it is not.
    return torch.nn.Sequential(twice := torch.nn.Linear(64, 64), block, twice)


def adapted(model):
    shake(nn.lora_state_dict(nn.apply_lora(model, 4, 8)).values(), 0.05, seed=1)
    return model


def test_merging_a_layer_that_is_used_twice_changes_no_output():
    wanted = (model := adapted(own_model()))(rows())
    model[0].merge()
    torch.testing.assert_close(model(rows()), wanted)


@pytest.mark.parametrize("wrapper", ["none", "parallel", "compiled", "compiled block"])
def test_peft_loads_an_adapter_of_ones_own_model_however_that_is_wrapped(wrapper, out):
    wanted = (model := adapted(own_model()))(rows())
    if wrapper == "compiled block":
        model[1] = torch.compile(model[1], backend="eager")
    elif wrapper == "compiled":
        model = torch.compile(model, backend="eager")
    elif wrapper == "parallel":
        model = torch.nn.DataParallel(model)
    nn.save_lora(model, out)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(own_model(), out)(rows()), wanted)
    torch.testing.assert_close(nn.load_lora(own_model(), out)(rows()), wanted)


def test_loading_keeps_the_parameters_that_an_optimiser_holds(out):
    nn.save_lora(saved := adapted(own_model()), out)
    held = set((model := nn.apply_lora(own_model(), 4, 2)).parameters())
    assert set(nn.load_lora(model, out).parameters()) == held
    assert torch.equal(model(rows()), saved(rows()))


def test_a_merge_while_the_adapter_is_off_still_holds_the_update():
    wanted = (layer := trained(base_layer("linear")))(rows())
    with nn.adapters_disabled(layer):
        layer.merge()
    torch.testing.assert_close(layer(rows()), wanted)


def test_a_merge_into_a_computed_weight_is_refused_and_changes_nothing():
    layer = trained(torch.nn.utils.parametrizations.weight_norm(base_layer("linear")))
    wanted = layer(rows())
    with pytest.raises(TypeError, match="computed weight"):
        layer.merge()
    assert torch.equal(layer(rows()), wanted)


def test_training_a_merged_layer_is_an_error():
    model = torch.nn.Sequential(trained(base_layer("linear")), torch.nn.Linear(32, 1))
    model[0].merge()
    with pytest.raises(RuntimeError, match="unmerge"):
        model(rows()).sum().backward()


def test_a_4_bit_base_is_never_repacked_and_one_that_was_is_refused():
    layer = trained(base := base_layer("4-bit")).eval()
    codes = base.weight.data.clone()
    layer(rows())
    assert torch.equal(base.weight.data, codes)
    assert nn.count_parameters(layer) == (4 * 96, 4 * 96 + 64 * 32 + 32)
    base.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ValueError, match="repacked"):
        nn.LoRALinear(base, 4, 8)


def test_a_parent_that_reads_the_weight_gets_the_adapted_one():
    attention = nn.apply_lora(torch.nn.MultiheadAttention(64, 4), 4, 8, ["out_proj"])
    attention(rows(), rows(), rows())[0].sum().backward()
    assert attention.out_proj.lora_B.grad.any()


@pytest.mark.parametrize(
    ("family", "targets", "options"),
    [
        ("llama", "all-linear", {}),
        ("llama", ["layers.1.self_attn.k_proj", "up_proj"], {"rslora": True}),
        ("qwen2", ["q_proj", "v_proj"], {"dora": True}),
        ("gpt2", "all-linear", {"dora": True}),
    ],
)
def test_peft_loads_what_is_saved_and_agrees_on_counts_logits_and_gradients(
    family, targets, options, tiny, out
):
    base = tiny(family)
    model = nn.apply_lora(base.load(), 4, 6, targets, **options)
    shake(nn.lora_state_dict(model).values(), 0.05, seed=1)
    nn.save_lora(model, out)
    theirs = peft.PeftModel.from_pretrained(base.load(), out, is_trainable=True)
    assert nn.count_parameters(model) == theirs.get_nb_trainable_parameters()
    fresh = peft.LoraConfig(r=4, target_modules=targets, use_dora="dora" in options)
    counts = peft.get_peft_model(base.load(), fresh).get_nb_trainable_parameters()
    assert nn.count_parameters(model) == counts
    assert distance(base.logits(model), base.logits(theirs)) < 1e-5
    assert distance(base.logits(model), base.logits(base.load())) > 1e-2
    gradients = []
    for each in (model, theirs):
        each(torch.arange(20)[None]).logits.square().sum().backward()
        gradients.append(torch.cat([p.grad.ravel() for p in each.parameters() if p.requires_grad]))
    assert distance(*gradients) < 1e-4
    assert adapterctl.inspect(out).mergeable
    with nn.adapters_disabled(model):
        assert torch.equal(base.logits(model), base.logits(base.load()))


def test_an_adapter_on_a_4_bit_base_is_saved_as_that(llama, tmp_path, out):
    packed = llama.load(quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    model = nn.apply_lora(packed, 4, 8, ["q_proj"])
    shake(nn.lora_state_dict(model).values(), 0.05, seed=1)
    nn.save_lora(model, tmp_path / "adapter")
    adapterctl.merge(tmp_path / "adapter", out)
    assert distance(llama.logits(llama.load(out)), llama.logits(model)) < 1e-4


def test_it_loads_what_peft_saved_and_saves_it_again(llama, tmp_path, out):
    patterns = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 20}}
    saved = llama.train(tmp_path / "adapter", use_dora=True, use_rslora=True, **patterns)
    model = nn.load_lora(nn.apply_lora(llama.load(), 8, 8, ["q_proj"]), saved.folder)
    assert distance(llama.logits(model), saved.logits) < 1e-5
    nn.save_lora(model, out)
    again = peft.PeftModel.from_pretrained(llama.load(), out)
    assert distance(llama.logits(again), saved.logits) < 1e-5


def test_an_adapter_that_does_not_fit_leaves_the_model_as_it_was(llama, tmp_path):
    saved = llama.train(tmp_path / "adapter", modules_to_save=["model.norm"])
    with pytest.raises(adapterctl.InputError, match=r"model\.norm\.weight"):
        nn.load_lora(model := llama.load(), saved.folder)
    assert not nn.lora_state_dict(model)


@pytest.mark.parametrize("targets", [["proj"], ["q_proj", "vproj"], "embed_tokens"])
def test_a_target_that_matches_nothing_is_an_error(targets, llama):
    with pytest.raises(ValueError, match=r"No linear layer matches .* down_proj"):
        nn.apply_lora(llama.load(), 4, 8, targets)
