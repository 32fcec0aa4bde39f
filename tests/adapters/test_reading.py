import dataclasses
import json
import re
import shutil

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file

import adapterctl
from adapterctl.adapters import settings
from adapterctl.adapters.updates import Scaling
from tests.support.files import WEIGHTS, edit_json, edit_tensors, layer, read_json, tensors_of

CONFIG = "adapter_config.json"
DOWN, UP = (f"base_model.model.{layer()}.lora_{part}.weight" for part in "AB")


def problem(adapter):
    with pytest.raises(adapterctl.InputError) as caught:
        adapterctl.merge(adapter, adapter.parent / "out", dry_run=True)
    return str(caught.value)


def digest(adapter):
    return adapterctl.inspect(adapter).digest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(encoding, adapter):
    before = digest(adapter)
    text = json.dumps(read_json(adapter / CONFIG), indent=2).replace("\n", "\r\n")
    (adapter / CONFIG).write_bytes(text.encode(encoding))
    assert digest(adapter) == before


def test_the_weights_file_stands_for_its_folder(adapter):
    assert digest(adapter / WEIGHTS) == digest(adapter / CONFIG) == digest(adapter)


def test_a_run_folder_names_its_checkpoints(adapter, tmp_path):
    for step in (1000, 500):
        shutil.copytree(adapter, tmp_path / "run" / f"checkpoint-{step}")
    assert "holds checkpoint-500, checkpoint-1000" in problem(tmp_path / "run")


def test_the_digest_follows_behaviour_and_nothing_else(adapter):
    plain = digest(adapter)
    (adapter / "README.md").write_text("A card.")
    idle = {"base_model_name_or_path": "/elsewhere", "lora_dropout": 0.1, "use_dora": False}
    edit_json(adapter / CONFIG, rank_pattern={}, lora_alpha=24.0, peft_version="0.9.0", **idle)
    assert digest(adapter) == plain
    seen = {plain}
    for change in (
        {"lora_alpha": 25},
        {"use_rslora": True},
        {"alpha_pattern": {"q_proj": 1, "0.*": 2}},
        {"alpha_pattern": {"0.*": 2, "q_proj": 1}},
    ):
        edit_json(adapter / CONFIG, **change)
        seen.add(digest(adapter))
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    seen.add(digest(adapter))
    edit_tensors(adapter / WEIGHTS, lambda tensors: tensors[UP][0].add_(1))
    assert len({*seen, digest(adapter)}) == 7


def test_an_unknown_field_stops_the_merge_unless_it_is_empty_or_vouched_for(adapter, out):
    edit_json(adapter / CONFIG, later=None, newer=False, newest={}, use_magic=True)
    assert "--ignore-field use_magic" in problem(adapter)
    assert "newer" not in problem(adapter)
    assert adapterctl.merge(adapter, out, ignore_fields=["use_magic"]).kept > 0.9


def test_a_method_in_the_wrong_case_is_named(adapter):
    edit_json(adapter / CONFIG, peft_type="lora")
    assert "Write 'LORA'" in problem(adapter)


def test_a_known_obstacle_cannot_be_waved_off(adapter, out):
    edit_json(adapter / CONFIG, alora_invocation_tokens=[4])
    with pytest.raises(adapterctl.InputError, match="aLoRA"):
        adapterctl.merge(adapter, out, ignore_fields=["alora_invocation_tokens"])


@pytest.mark.parametrize(
    "kind", [peft.LoraConfig, peft.AdaLoraConfig, peft.IA3Config, peft.TrainableTokensConfig]
)
def test_every_field_of_the_installed_peft_is_accounted_for(kind):
    known = {*settings.BEHAVIOUR, *settings.DESCRIPTIVE, *settings.SETTLED, *settings.UNMERGEABLE}
    fields = dataclasses.fields(kind)
    assert {field.name for field in fields} <= known
    for field in fields:
        if settings.BEHAVIOUR.get(field.name):
            assert field.default == settings.BEHAVIOUR[field.name]


BROKEN = {
    "no tensors": (lambda t: {}, "ZeRO-3"),
    "zero-sized": (lambda t: {name: torch.zeros(0) for name in t}, "ZeRO-3"),
    "untrained": (lambda t: {n: v * ("lora_A" in n) for n, v in t.items()}, "changes nothing"),
    "half a pair": (lambda t: t.pop(DOWN), "no lora_A.weight"),
    "flattened": (lambda t: t.update({UP: t[UP].flatten()}), "do not fit"),
    "another rank": (lambda t: t.update({DOWN: t[DOWN][:4], UP: t[UP][:, :4]}), "config says 8"),
    "infinite": (lambda t: t[UP].fill_(float("-inf")), "NaN or infinity"),
    "a stray": (
        lambda t: t.update({UP.replace("_B", "_C"): torch.ones(1)}),
        "unknown tensor lora_C",
    ),
    "two adapters": (
        lambda t: {
            n.replace(".weight", f".{a}.weight"): v.clone() for n, v in t.items() for a in "xy"
        },
        "several adapters",
    ),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_save_names_its_cause(fault, adapter):
    spoil, cause = BROKEN[fault]
    edit_tensors(adapter / WEIGHTS, spoil)
    assert cause in problem(adapter)
    assert any(cause in found for found in adapterctl.inspect(adapter).problems)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (CONFIG, b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (WEIGHTS, b"", "not a safetensors file"),
        (WEIGHTS, (1 << 40).to_bytes(8, "little") + b"{}", "the limit is 100.0 MB"),
        (CONFIG, b'{"model_type": "llama"}', "not an adapter's config"),
        (CONFIG, b'{"peft_type": "LORA",}', "line 1"),
        (CONFIG, b"[" * 100_000, "not valid JSON"),
        (CONFIG, b'{"peft_type": "LORA", "r": "8"}', "r must be a positive whole number"),
        (CONFIG, b'{"peft_type": "LORA", "rank_pattern": {"(": 1}}', "regular expressions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_it_claims(name, content, cause, adapter):
    (adapter / name).write_bytes(content)
    assert cause in problem(adapter)


def test_an_oversized_config_is_refused_unread(adapter):
    with (adapter / CONFIG).open("r+b") as file:
        file.truncate(200_000_000)
    assert "the limit is 100.0 MB" in problem(adapter)


def test_pickled_code_never_runs(adapter, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (adapter / WEIGHTS).unlink()
    torch.save({DOWN: Payload()}, adapter / "adapter_model.bin")
    assert "more than tensors" in problem(adapter)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["prompt", "prefix"],
)
def test_virtual_tokens_can_be_inspected_but_not_merged(config, llama, tmp_path):
    folder = llama.train(tmp_path / "adapter", config).folder
    found = adapterctl.inspect(folder)
    assert found.parameters == sum(t.numel() for t in tensors_of(folder).values())
    assert not found.mergeable
    assert "nothing to merge" in problem(folder)


def test_a_bottleneck_can_be_inspected_but_not_merged(tmp_path):
    (folder := tmp_path / "adapter").mkdir()
    config = {"config": {"reduction_factor": 16}, "model_name": "roberta-base", "name": "sst"}
    (folder / CONFIG).write_text(json.dumps(config))
    torch.save(
        {"layer.0.adapters.sst.adapter_up.weight": torch.ones(8, 2)}, folder / "pytorch_adapter.bin"
    )
    assert (adapterctl.inspect(folder).kind, adapterctl.inspect(folder).parameters) == (
        "BOTTLENECK",
        16,
    )
    assert "nonlinearity" in problem(folder)


@pytest.mark.parametrize("dora", [False, True])
def test_an_mlx_adapter_merges_with_its_own_scale(dora, llama, tmp_path, out):
    trained = llama.train(tmp_path / "adapter", r=4, lora_alpha=20, use_dora=dora)
    parts = {"lora_A.weight": "lora_a", "lora_B.weight": "lora_b", "lora_magnitude_vector": "m"}
    tensors = {
        name.removeprefix("base_model.model.").replace(old, new): tensor.t().contiguous()
        for name, tensor in tensors_of(trained.folder).items()
        for old, new in parts.items()
        if name.endswith(old)
    }
    (trained.folder / WEIGHTS).unlink()
    save_file(tensors, trained.folder / "adapters.safetensors")
    config = {"model": str(llama.folder), "fine_tune_type": "dora" if dora else "lora", "iters": 9}
    config |= {"num_layers": 2, "lora_parameters": {"rank": 4, "scale": 5.0, "dropout": 0.0}}
    (trained.folder / CONFIG).write_text(json.dumps(config))
    llama.assert_merges(trained, out)


def test_an_expression_as_long_as_unsloths_is_taken(adapter, out):
    parts = ("language|text", "self_attn|attention|attn|mlp|feed_forward", "q_proj|k_proj|v_proj")
    wide = "".join(f".*?(?:{part})" for part in parts)
    edit_json(adapter / CONFIG, target_modules=rf"(?i)(?:{wide}.*?)|(?:\bmodel\.layers\.\d+\..*)")
    assert adapterctl.merge(adapter, out, dry_run=True).tensors["updated"] == 2


parts = st.sampled_from(["model", "layers", "0", "1", "10", "attn", "q_proj", "qxproj", "proj"])
names = st.lists(parts, min_size=1, max_size=4).map(".".join)
regexes = (
    names | names.map("^{}".format) | names.map(r".*\.{}".format) | names.map("{}|attn".format)
)
regexes |= names.map(re.escape) | names.map(lambda name: name.replace("_", "."))


@given(patterns=st.dictionaries(regexes, st.integers(1, 99), max_size=5), module=names)
def test_patterns_resolve_as_they_do_in_peft(patterns, module):
    wanted = patterns.get(get_pattern_key(patterns.keys(), module), 100)
    assert Scaling(100, 100, rank_pattern=patterns).rank_of(module) == wanted


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True),
        peft.LoHaConfig(target_modules=["q_proj"]),
    ],
    ids=["dora", "loha"],
)
def test_an_untrained_adapter_of_any_method_is_refused(config, llama, tmp_path, out):
    with pytest.raises(adapterctl.InputError, match="changes nothing"):
        adapterctl.merge(llama.train(tmp_path / "adapter", config, size=0).folder, out)
