import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import adapterctl
from adapterctl import nn
from adapterctl.cli.group import verbs
from adapterctl.training import shapes
from tests.support.files import run_cli

LLAMA_2_7B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008}
LLAMA_2_7B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000}
ATTENTION = "q_proj,k_proj,v_proj,o_proj"


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (path := tmp_path / "config.json").write_text(json.dumps(LLAMA_2_7B | changes))
        return path

    return write


def methods(base, **options):
    return {plan.method: plan for plan in adapterctl.plan_train(base, **options).methods}


def test_llama_2_7b(config):
    found = methods(config(), targets=ATTENTION, gpu_memory=24, gradient_checkpointing=True)
    assert (found["lora"].trainable, found["full"].trainable) == (16_777_216, 6_738_415_616)
    sizes = [found[name].state_bytes for name in ("lora", "qlora", "full")]
    sizes.append(found["full"].most_state_bytes)
    assert [round(size / 1e9, 1) for size in sizes] == [13.7, 4.1, 107.8, 121.3]
    assert (found["lora"].fits, found["full"].fits) == (True, False)
    assert not methods(config(), gpu_memory="24GB")["lora"].fits


def test_a_prefix_and_a_prompt_on_grouped_query_heads(config):
    path = config(num_key_value_heads=8)
    assert methods(path, virtual_tokens=16)["prefix"].trainable == 1_048_576
    assert methods(path, virtual_tokens=100)["prompt"].trainable == 409_600


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3", "phi3", "gpt2"])
def test_counts_equal_pefts(family, tiny):
    base, virtual = tiny(family), {"task_type": "CAUSAL_LM", "num_virtual_tokens": 5}
    found = methods(base.folder, rank=3, virtual_tokens=5, bottleneck_size=7)
    for name, settings in {
        "lora": peft.LoraConfig(r=3, target_modules="all-linear"),
        "dora": peft.LoraConfig(r=3, target_modules="all-linear", use_dora=True),
        "prefix": peft.PrefixTuningConfig(**virtual),
        "prompt": peft.PromptTuningConfig(**virtual),
    }.items():
        trainable, total = peft.get_peft_model(base.load(), settings).get_nb_trainable_parameters()
        assert (found[name].trainable, found["full"].trainable) == (trainable, total - trainable)
    nn.apply_bottlenecks(model := base.load(), 7)
    assert found["bottleneck"].trainable == nn.count_parameters(model).trainable


@pytest.mark.parametrize("family", shapes.PLAIN_FAMILIES)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_key_value_heads": 8},
        {"num_key_value_heads": 8, "head_dim": 64, "tie_word_embeddings": True},
        {"num_key_value_heads": 4, "head_dim": 96, "attention_bias": True, "mlp_bias": True},
    ],
)
def test_the_families_that_skip_transformers_get_its_answer(family, changes):
    settings = LLAMA_2_7B | {"model_type": family, "num_hidden_layers": 2} | changes
    assert shapes.shape_of(settings, "") == shapes.built(settings, "")


def test_flops_and_activations_are_close_to_what_torch_counts(tmp_path):
    from torch.utils.flop_counter import FlopCounterMode

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 8, "num_attention_heads": 4, "vocab_size": 16}
    (config := transformers.LlamaConfig(**sizes)).save_pretrained(tmp_path)
    plan = adapterctl.plan_train(tmp_path, rank=4, length=64)
    model = nn.apply_lora(transformers.LlamaForCausalLM(config).bfloat16(), 4, 8)
    weights, kept = {p.data_ptr() for p in model.parameters()}, {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes() * (storage.data_ptr() not in weights)
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks, FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 64, dtype=torch.long), use_cache=False)
    lora = plan.methods[1]
    counts = counter.get_flop_counts()["Global"]
    products = counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]
    assert products == 64 * (plan.base_flops + lora.extra_flops)
    assert lora.activation_bytes == pytest.approx(sum(kept.values()), rel=0.1)


def test_serving(config):
    options = {"adapters": 1000, "targets": ATTENTION, "batch_size": 4}
    plan = adapterctl.plan_serve(config(), gpu_memory=24, **options)
    assert (plan.adapter_bytes, plan.kv_bytes) == (32 << 20, 4 << 30)
    assert plan.resident == (21.6e9 - 2 * 6_738_415_616 - (4 << 30)) // (32 << 20) == 114
    every_layer = adapterctl.plan_serve(config(), gpu_memory=24, adapters=1).adapter_bytes
    assert (plan.slot_bytes, plan.max_loras) == (every_layer, 47)
    assert adapterctl.plan_serve(config(), gpu_memory=24, rank=9, **options).max_loras == 47
    assert plan.paging_seconds == pytest.approx(0.886 * (32 << 20) / 25e9)
    assert adapterctl.plan_serve(config(), gpu_memory="80GiB", **options).miss_rate == 0
    assert adapterctl.plan_serve(config(), gpu_memory=16, **options).resident == 0
    assert adapterctl.plan_serve(config(), gpu_memory=16, quantized=True, **options).resident > 100


def test_figures_are_never_printed_with_an_exponent(config):
    path = str(config(num_hidden_layers=1, vocab_size=97_340))  # 999.8M parameters
    assert "has 1B parameters" in CliRunner().invoke(verbs, ["plan", "train", path]).stdout
    serve = ["plan", "serve", path, "--adapters=2", "--gpu-memory=24", "--bandwidth=0.01"]
    assert "249.9 ms a load" in CliRunner().invoke(verbs, serve).stdout


def test_a_hub_model_is_planned_without_its_weights_or_torch(hub):
    done = run_cli("plan", "train", "org/base", env=hub.env | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert not imported & {"torch", "transformers"}
    cached = {path.name for path in Path(hub.env["HF_HOME"]).rglob("snapshots/*/*")}
    assert cached == {"config.json"}


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"hidden_size": "4096"}, "hidden_size"),
        ({"num_hidden_layers": 10**6}, "the limit"),
        ({"vocab_size": 10**400}, "vocab_size"),
        ({"model_type": "t5"}, "causal language model"),
        ({"model_type": "unheard-of"}, "unheard-of"),
    ],
)
def test_a_config_that_can_not_be_planned_says_why(changes, fault, config):
    with pytest.raises(adapterctl.InputError, match=fault):
        adapterctl.plan_train(config(**changes))
