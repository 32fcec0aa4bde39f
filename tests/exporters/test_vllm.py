"""What a bundle holds, and what is kept out of one. tests/serving runs bundles in vLLM."""

import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers
import yaml
from click.testing import CliRunner
from safetensors.torch import save_file

import adapterctl
from adapterctl.cli.group import verbs
from adapterctl.documents import unpacked
from adapterctl.exporters.stencils import Stencil
from tests.support.conformance import Conformance
from tests.support.files import (
    WEIGHTS,
    contents,
    edit_json,
    edit_tensors,
    read_json,
    rename_tensors,
    run_cli,
    tensors_of,
)
from tests.support.language import save_tokenizer, talker
from tests.support.zoo import Tiny, distance, shake


class TestConformance(Conformance):
    target = "vllm"

    def export(self, adapter, output, **options):
        return adapterctl.export_vllm(adapter, output, **options)


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTERCTL_HOME", str(tmp_path / "home"))
    return adapterctl.Registry()


@pytest.fixture
def fleet(llama, tmp_path):
    return [llama.train(tmp_path / f"tenant-{seed}", seed=seed).folder for seed in range(3)]


def settings_of(bundle):
    return yaml.safe_load((bundle / "vllm.yaml").read_text())


def started(bundle, *arguments, **variables):
    """The folder that start.sh runs vLLM in, and its arguments."""
    programs = {
        "vllm": '[ "$1" != --version ] || exec echo "$VERSION"; pwd; printf "%s\\n" "$@"',
        "uname": 'echo "$SYSTEM"',
    }
    for name, script in programs.items():
        (bundle.parent / name).write_text(f"#!/bin/sh\n{script}\n")
        (bundle.parent / name).chmod(0o755)
    environment = {"PATH": f"{bundle.parent}{os.pathsep}{os.environ['PATH']}"} | variables
    command = [bundle / "start.sh", *arguments]
    lines = subprocess.check_output(command, cwd=bundle.parent, env=environment, text=True)
    return lines.splitlines()


def test_the_config_and_lock_follow_from_the_adapters(llama, tmp_path, out):
    folders = [llama.train(tmp_path / f"r{rank}", r=rank).folder for rank in (3, 17)]
    names = [f"{folder.name}-{adapterctl.inspect(folder).digest[:12]}" for folder in folders]
    result = CliRunner().invoke(
        verbs, ["export", "vllm", *map(str, folders), "-o", str(out), "--stable-names", "--json"]
    )
    served = [[names[0], "r3"], [names[1], "r17"]]
    assert [made["names"] for made in json.loads(result.stdout)["adapters"]] == served
    assert settings_of(out) == {
        "host": "127.0.0.1",
        "model": str(llama.folder),
        "served-model-name": "base",
        "enable-lora": True,
        "max-lora-rank": 32,
        "max-loras": 5,
        "max-cpu-loras": 8,
        "lora-modules": [f"{name}=./adapters/{both[0]}" for both in served for name in both],
    }
    own = {f"adapters/{name}/{file}" for name in names for file in (WEIGHTS, "adapter_config.json")}
    assert contents(out, records=False).keys() == own | {"vllm.yaml", "start.sh", "bundle.lock"}
    assert [entry["rank"] for entry in read_json(out / "bundle.lock")["adapters"]] == [3, 17]
    assert "/" not in (out / "bundle.lock").read_text()


def test_a_base_from_the_hubs_cache_is_named_by_its_commit(llama, fleet, tmp_path, out):
    commit = "0123456789" * 4
    base = shutil.copytree(llama.folder, tmp_path / "models--org--base/snapshots" / commit)
    made = adapterctl.export_vllm(fleet, out, base=base)
    assert (settings_of(out)["model"], settings_of(out)["revision"]) == ("org/base", commit)
    config = read_json(out / made.adapters[0].path / "adapter_config.json")
    assert config["base_model_name_or_path"] == "org/base"
    assert not any(str(tmp_path).encode() in (out / name).read_bytes() for name in contents(out))


def test_names_and_paths_stay_text_in_yaml_and_the_shell(llama, tmp_path):
    base = shutil.copytree(llama.folder, tmp_path / "a: [b]\n# $(touch hit) é")
    folders = [llama.train(tmp_path / name).folder for name in ("--x=y,`touch hit`\n", "null", "é")]
    bundle = tmp_path / "-'; touch hit; '"
    made = adapterctl.export_vllm(folders, bundle, base=base, stable_names=True)
    assert [a.names[1] for a in made.adapters] == ["x-y-touch-hit", "null", "adapter"]
    assert settings_of(bundle)["model"] == str(base)
    assert started(bundle, "a b") == [str(bundle), "serve", "a b", "--config", "vllm.yaml"]
    assert started(bundle, "null")[2] == str(tmp_path / "null")


def test_a_cpu_always_has_a_slot_spare_and_a_gpu_has_at_most_eight(llama, fleet, tmp_path, out):
    fleet.append(llama.train(tmp_path / "fourth", seed=4).folder)
    adapterctl.export_vllm(fleet, out, stable_names=True)
    gpu_only = "vllm.v1.worker.gpu_worker.Worker"
    assert (settings_of(out)["max-loras"], settings_of(out)["worker-cls"]) == (8, gpu_only)

    def flags(*arguments, **environment):
        return " ".join(started(out, *arguments, **environment)[2:-2])

    logged = "WARNING about the CPU\n0.31.0"
    assert flags("org/base", "-q", VERSION=logged) == "org/base --worker-cls auto -q"
    on_cpu = "--worker-cls auto --max-loras 9 --max-cpu-loras 16"
    assert flags(VERSION="0.31.0+cpu") == flags(VLLM_TARGET_DEVICE="CPU") == on_cpu
    adapterctl.export_vllm(fleet, out, max_loras=4, force=True)
    assert (settings_of(out)["max-loras"], settings_of(out)["worker-cls"]) == (4, gpu_only)
    assert "--max-loras 5" in flags(SYSTEM="Darwin")
    adapterctl.export_vllm(fleet, out, max_loras=20, force=True)
    assert "worker-cls" not in settings_of(out)
    assert flags(SYSTEM="Darwin", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") == "--max-num-seqs 1"


@pytest.mark.parametrize(
    ("dtype", "alpha"), [(torch.float32, 6), (torch.bfloat16, 8), (torch.float16, 6)]
)
def test_a_stencil_gives_the_bytes_and_digest_of_the_long_way(
    fleet, dtype, alpha, tmp_path, out, monkeypatch
):
    for folder in fleet:
        edit_tensors(folder / WEIGHTS, lambda found: {k: t.to(dtype) for k, t in found.items()})
        rename_tensors(folder / WEIGHTS, lambda name: f"_orig_mod.{name}")
        edit_json(folder / "adapter_config.json", lora_alpha=alpha)
    (fleet[2] / "generation_config.json").write_text("{}")
    followed, follow = [], Stencil.follow
    monkeypatch.setattr("adapterctl.exporters.stencils._RUN_BYTES", 700)
    monkeypatch.setattr(Stencil, "follow", lambda *given: followed.append(1) or follow(*given))
    together = adapterctl.export_vllm(fleet, out, threads=1)
    assert len(followed) == 2
    [alone] = adapterctl.export_vllm(fleet[2], tmp_path / "alone").adapters
    assert together.adapters[2] == alone
    assert contents(out / alone.path) == contents(tmp_path / "alone" / alone.path)
    assert adapterctl.verify(out, quick=True).passed


def test_a_shape_gets_a_stencil_once_it_recurs(llama, fleet, tmp_path, out, monkeypatch):
    monkeypatch.setattr("adapterctl.api.bundling._MOST_STENCILS", 2)
    followed, follow = [], Stencil.follow
    monkeypatch.setattr(Stencil, "follow", lambda *given: followed.append(1) or follow(*given))
    odd = [llama.train(tmp_path / f"r{rank}", r=rank).folder for rank in (1, 2)]
    adapterctl.export_vllm([*odd, *fleet], out, threads=1)
    assert len(followed) == 1


def test_broken_values_are_found_in_an_adapter_that_a_stencil_fits(fleet, out):
    edit_tensors(fleet[1] / WEIGHTS, lambda found: found[max(found)].fill_(torch.nan))
    edit_tensors(
        fleet[2] / WEIGHTS, lambda found: [t.zero_() for k, t in found.items() if "_B" in k]
    )
    with pytest.raises(adapterctl.InputError, match=r"(?s)2 of 3 .*holds NaN.*changes nothing"):
        adapterctl.export_vllm(fleet, out, threads=1)
    assert not out.exists()


def test_one_idle_module_only_sends_an_adapter_the_long_way(fleet, out):
    edit_tensors(fleet[1] / WEIGHTS, lambda found: found[min(found)].zero_())
    adapterctl.export_vllm(fleet, out, threads=1)
    assert len(list((out / "adapters").iterdir())) == 3
    assert adapterctl.verify(out).modules_checked == 30


def test_each_refusal_is_named_and_inspect_agrees(tiny, tmp_path, out):
    base = tiny("qwen2")
    refused = {
        "DoRA's magnitudes": {"use_dora": True},
        "trained biases": {"bias": "lora_only"},
        "saved weights that differ": {"modules_to_save": ["embed_tokens"]},
        "trained token embeddings": {"trainable_token_indices": [5]},
        "would skip or reject 1 module: lm_head": {"target_modules": ["lm_head"]},
        "vLLM takes up to 512": {"r": 513},
        "IA3 is not LoRA": {"config": peft.IA3Config(task_type="CAUSAL_LM")},
        "adds learned tokens": {
            "config": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        },
    }
    folders = [base.train(tmp_path / f"{n}", **s).folder for n, s in enumerate(refused.values())]
    with pytest.raises(adapterctl.RefusedError, match="8 of 9 adapters") as caught:
        adapterctl.export_vllm([*folders, base.train(tmp_path / "sound").folder], out)
    assert not out.exists()
    for folder, reason, problem in zip(folders, refused, caught.value.problems, strict=True):
        [verdict] = adapterctl.inspect(folder, base=base.folder).exports["vllm"]
        assert reason in verdict
        assert problem == f"Can't export {folder}. {verdict}"
        if "adapterctl merge" in verdict:
            adapterctl.merge(folder, out, dry_run=True)


def test_saved_modules_that_equal_the_bases_are_left_out(llama, tmp_path, out):
    folder = llama.train(tmp_path / "adapter", modules_to_save=["lm_head"]).folder
    head = tensors_of(llama.folder)["model.embed_tokens.weight"]
    edit_tensors(folder / WEIGHTS, lambda found: found | {"base_model.model.lm_head.weight": head})
    assert "--base" in adapterctl.inspect(folder).exports["vllm"][0]
    [made] = adapterctl.export_vllm(folder, out).adapters
    assert all(".lora_" in key for key in tensors_of(out / made.path))
    assert adapterctl.verify(out).passed
    notes = adapterctl.export_gguf(folder, tmp_path / "a.gguf").notes
    assert "Left out 1 saved tensor that the base has already." in notes


def test_a_vision_tower_is_refused_unless_training_left_it_alone(tiny, tmp_path, out):
    folder = tiny("llava").train(tmp_path / "adapter").folder
    with pytest.raises(adapterctl.RefusedError, match=r"skip or reject 5 modules: model\.m"):
        adapterctl.export_vllm(folder, out)
    edit_tensors(
        folder / WEIGHTS,
        lambda found: [t.zero_() for k, t in found.items() if "language" not in k and "_B" in k],
    )
    [made] = adapterctl.export_vllm(folder, out).adapters
    assert all(".language_model." in key for key in tensors_of(out / made.path))
    assert adapterctl.verify(out).passed


@pytest.mark.parametrize(
    ("family", "parameter", "keys"),
    [
        ("mixtral", "gate_up_proj", [f"block_sparse_moe.experts.2.w{n}" for n in (1, 2, 3)]),
        ("gpt_oss", "down_proj", ["mlp.experts", "mlp.experts.base_layer"]),
    ],
)
def test_experts_that_were_not_trained_get_zeros(tiny, family, parameter, keys, tmp_path, out):
    settings = {"target_parameters": [f"mlp.experts.{parameter}"]}
    folder = tiny(family).train(tmp_path / "adapter", **settings).folder
    [made] = adapterctl.export_vllm(folder, out).adapters
    wanted = {f"base_model.model.model.layers.1.{key}.lora_B.weight" for key in keys}
    assert wanted < tensors_of(out / made.path).keys()
    assert adapterctl.verify(out).passed


def test_the_server_gets_the_base_as_it_was_trained(fleet, out):
    def record(folder, kind):
        (folder / "adapterctl.json").write_text(json.dumps({"trained_on": {"kind": kind}}))

    record(fleet[1], "nf4")
    with pytest.raises(adapterctl.RefusedError, match="quantised differently"):
        adapterctl.export_vllm(fleet, out, threads=1)
    with pytest.raises(adapterctl.RefusedError, match=r"llama\.cpp lacks.*adapterctl merge"):
        adapterctl.export_gguf(fleet[1], out)
    base = read_json(fleet[1] / "adapter_config.json")["base_model_name_or_path"]
    assert "llama.cpp lacks" in adapterctl.inspect(fleet[1], base=base).exports["gguf"][0]
    adapterctl.export_gguf(fleet[1], out.with_suffix(".gguf"), trained_on="none")
    adapterctl.export_vllm(fleet[1], out)
    assert settings_of(out)["quantization"] == "bitsandbytes"
    adapterctl.export_vllm(fleet, out, trained_on="none", force=True)
    assert "quantization" not in settings_of(out)
    record(fleet[1], "fp4")
    with pytest.raises(adapterctl.RefusedError, match="quantises a base only to NF4"):
        adapterctl.export_vllm(fleet[1], out, force=True)


def test_chat_templates_are_surfaced_and_new_tokens_refused(tmp_path, out):
    base = talker(tmp_path / "base")
    folders = [base.train(tmp_path / f"a{seed}", seed=seed).folder for seed in range(3)]
    save_tokenizer(folders[0])
    save_tokenizer(folders[1], chat="{{ messages }}")
    with pytest.raises(adapterctl.RefusedError, match=r"(?s)one chat template.*One for \S+a1\."):
        adapterctl.export_vllm(folders, out)
    made = adapterctl.export_vllm(folders, out, allow_mixed_templates=True)
    templates = [entry["chat_template"] for entry in read_json(out / "bundle.lock")["adapters"]]
    assert [name and (out / name).read_text() for name in templates] == [
        None,
        "{{ messages }}",
        None,
    ]
    assert any(note.startswith(f"{folders[1]}: The chat template") for note in made.notes)
    assert "chat-template" not in settings_of(out)
    adapterctl.export_vllm(folders[1], out, force=True)
    assert settings_of(out)["chat-template"] == f"./{templates[1]}"
    base.tokenizer.add_tokens(["<tool>"])
    base.tokenizer.save_pretrained(folders[2])
    with pytest.raises(adapterctl.RefusedError, match=r"the base lacks.*: <tool>"):
        adapterctl.export_vllm(folders, out, force=True)
    with pytest.raises(adapterctl.RefusedError, match=r"the base lacks.*: <tool>"):
        adapterctl.export_gguf(folders[2], out, force=True)


def test_the_server_stops_at_an_end_token_that_all_the_adapters_share(tmp_path, out):
    base = talker(tmp_path / "base")
    edit_json(base.folder / "generation_config.json", eos_token_id=[2, 1], max_new_tokens=7)
    folders = [base.train(tmp_path / f"a{seed}", seed=seed).folder for seed in range(3)]
    for folder in folders[:2]:
        save_tokenizer(folder)
        edit_json(folder / "tokenizer_config.json", eos_token="?")
    assert "for the base too" in " ".join(adapterctl.export_vllm(folders[:2], out).notes)
    given = out / settings_of(out)["generation-config"]
    loaded = transformers.GenerationConfig.from_pretrained(given)
    assert (loaded.eos_token_id, loaded.max_new_tokens) == ([2, 1, 3], 7)
    with pytest.raises(adapterctl.RefusedError, match="one end token"):
        adapterctl.export_vllm(folders, out, force=True)
    edit_json(folders[1] / "tokenizer_config.json", eos_token="<s>")  # The base stops there too.
    adapterctl.export_vllm(folders[1:], out, force=True)
    assert "generation-config" not in settings_of(out)


@pytest.mark.parametrize("kept_as", ["vocab.json", "tokenizer.model", "a processor's", "CRLF"])
def test_the_bases_tokenizer_saved_again_is_still_the_bases(kept_as, tmp_path, out):
    base = talker(tmp_path / "base")
    folders = [base.train(tmp_path / f"a{seed}", seed=seed).folder for seed in range(2)]
    save_tokenizer(folders[0])
    template, fast = base.folder / "chat_template.jinja", base.folder / "tokenizer.json"
    if kept_as == "CRLF":
        template.write_bytes(template.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    elif kept_as == "a processor's":
        edit_json(base.folder / "tokenizer_config.json", chat_template=template.read_text())
        template.unlink()
        (base.folder / "chat_template.json").write_text('{"chat_template": "{{ images }}"}')
    else:
        (base.folder / kept_as).write_text(json.dumps(read_json(fast)["model"]["vocab"]))
        fast.unlink()
    adapterctl.export_vllm(folders, out)
    assert not settings_of(out).keys() & {"chat-template", "generation-config"}


def test_a_vocabulary_that_is_not_the_bases_is_refused(tmp_path, out):
    folder = talker(tmp_path / "base").train(tmp_path / "adapter").folder
    save_tokenizer(folder)
    model = read_json(folder / "tokenizer.json")["model"]
    *_, first, second = words = model["vocab"]
    words[first], words[second] = words[second], words[first]
    edit_json(folder / "tokenizer.json", model=model)
    with pytest.raises(adapterctl.RefusedError, match="numbers otherwise"):
        adapterctl.export_vllm(folder, out)


def test_a_damaged_tokenizer_is_traced_to_its_adapter(fleet, out):
    texts = ('{"chat_template": [{"name": []}]}', '{"chat_template": "\\ud800"}', "{")
    for folder, text in zip(fleet, texts, strict=True):
        (folder / "tokenizer_config.json").write_text(text)
    with pytest.raises(adapterctl.InputError, match=r"(?s)1 of 3 .*tenant-2 .*not valid JSON"):
        adapterctl.export_vllm(fleet, out)
    assert len(adapterctl.export_vllm(fleet[:2], out, allow_mixed_templates=True).adapters) == 2


def test_a_stencil_is_not_used_for_other_scales(fleet, out):
    """The first pattern that matches counts, so even their order matters."""
    patterns = [("q_proj", 2), ("0.self_attn.q_proj", 40)]
    for folder, alpha, step in zip(fleet, (6, 6, 7), (1, -1, 1), strict=True):
        settings = {"lora_alpha": alpha, "alpha_pattern": dict(patterns[::step])}
        edit_json(folder / "adapter_config.json", **settings)
    adapterctl.export_vllm(fleet, out, threads=1)
    assert adapterctl.verify(out).passed


def test_versions_are_chosen_by_alias_or_tag_on_one_base(llama, fleet, registry, tmp_path, out):
    other = Tiny("llama", tmp_path / "other")
    shake((model := other.load()).parameters(), 0.01, seed=5)
    model.save_pretrained(other.folder)
    stranger = other.train(tmp_path / "stranger").folder
    for name, folder in zip(("a", "a", "b", "c"), (*fleet, stranger), strict=True):
        version = registry.add(folder, name, tags={"team": "cx"})
        registry.promote(version.reference, "staging")
    for chosen in ({"adapters": None, "alias": "staging"}, {"adapters": [*fleet, stranger]}):
        with pytest.raises(adapterctl.RefusedError, match=r"(different|other) weights"):
            adapterctl.export_vllm(output=out, **chosen)
    made = adapterctl.export_vllm("a@staging", out, alias="staging", base=llama.folder)
    assert [a.names for a in made.adapters] == [["a-v2"], ["b-v1"]]
    assert "Left out 1 version on other bases." in made.notes
    assert registry.show("b").exports[0].receipt["fingerprint"] == made.fingerprint
    with pytest.raises(adapterctl.UsageError, match="a:1, a:2 would all be a"):
        adapterctl.export_vllm(
            [], out, tags={"team": "cx"}, base=llama.folder, stable_names=True, force=True
        )


def test_a_damaged_blob_is_refused_though_a_stencil_fits_it(fleet, registry, tmp_path, out):
    for folder in fleet:
        registry.add(folder, "a")
    data = (fleet[2] / WEIGHTS).read_bytes()
    [blob] = [p for p in (tmp_path / "home").rglob("*") if p.is_file() and p.read_bytes() == data]
    blob.chmod(0o644)
    blob.write_bytes(data[:-4] + bytes([data[-4] ^ 1]) + data[-3:])
    with pytest.raises(adapterctl.RefusedError, match=f"a:3. {WEIGHTS} is damaged"):
        adapterctl.export_vllm(["a:1", "a:2", "a:3"], out, threads=1)


def test_bundling_imports_no_torch(fleet, out):
    script = "import adapterctl, sys; adapterctl.export_vllm(sys.argv[2:], sys.argv[1]); "
    script += "assert not {'torch', 'sqlalchemy', 'httpx2'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script, out, *fleet], check=True)


def test_a_pushed_bundle_holds_no_path_and_still_verifies(hub, fleet, out, tmp_path):
    adapterctl.export_vllm(fleet, out)
    done = run_cli("push", out, "org/bundle", env=hub.env)
    assert done.returncode == 0, done.stderr
    sent = hub.repos["org/bundle"].files
    assert sent.keys() >= contents(out).keys()
    assert not [name for name, data in sent.items() if bytes(tmp_path.parent) in data]
    with unpacked(sent) as download:
        assert adapterctl.verify(download, quick=True).passed


def test_a_stored_4_bit_base_is_served_in_its_own_form(llama, fleet, tmp_path, out):
    stored = tmp_path / "fp4"
    adapterctl.merge(fleet[0], stored, requantize=True, quant_type="fp4")
    assert adapterctl.export_vllm(fleet[1], out, base=stored).trained_on.startswith("FP4")
    assert settings_of(out)["quantization"] == "bitsandbytes"
    assert adapterctl.verify(out).passed
    with pytest.raises(adapterctl.RefusedError, match="already holds"):
        adapterctl.export_vllm(fleet, out, base=stored, force=True)


def test_an_mlx_adapter_becomes_peft(llama, tmp_path, out):
    trained, folder = llama.train(tmp_path / "peft"), tmp_path / "mlx"
    folder.mkdir()
    tensors = {
        key.removeprefix("base_model.model.").removesuffix(".weight").lower(): t.T.contiguous()
        for key, t in tensors_of(trained.folder).items()
    }
    save_file(tensors, folder / "adapters.safetensors")
    config = {"model": str(llama.folder), "lora_parameters": {"rank": 4, "scale": 1.5}}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    [made] = adapterctl.export_vllm(folder, out).adapters
    attached = peft.PeftModel.from_pretrained(llama.load(), out / made.path)
    assert distance(llama.logits(attached), trained.logits) < 1e-5
