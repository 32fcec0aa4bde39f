"""The families that go through onnxruntime-genai's builder."""

import copy
import json
import shutil
import tempfile

import numpy as np
import onnx
import peft
import pytest
import torch
import transformers
from click.testing import CliRunner

import adapterctl
from adapterctl.cli.group import verbs
from adapterctl.exporters.onnx.builder.coverage import FAMILIES
from tests.support import families, graphs
from tests.support.conformance import Conformance
from tests.support.files import ROOT, contents, edit_json, read_json
from tests.support.graphs import BUILT, gap
from tests.support.zoo import IDS, Tiny

WINDOW = {"sliding_window": 6}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | settings}


PECULIAR = {
    "Gemma2ForCausalLM": WINDOW,
    "Gemma3ForCausalLM": WINDOW
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e2},
        },
    },
    "GraniteForCausalLM": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    "HunYuanDenseV1ForCausalLM": rope("dynamic", alpha=1000.0, factor=1.0),
    "LlamaForCausalLM": rope("linear", factor=4.0)
    | {"attention_bias": True, "mlp_bias": True}
    | WINDOW,  # Which transformers ignores, in this family.
    "MistralForCausalLM": WINDOW,
    "NemotronForCausalLM": {"head_dim": 32},
    "PhiForCausalLM": {"head_dim": 32, "hidden_size": 128},
    "Phi3ForCausalLM": {"original_max_position_embeddings": 16}
    | rope("longrope", attention_factor=1.5, short_factor=[1.5] * 8, long_factor=[3.0] * 8),
    "Qwen2ForCausalLM": rope("yarn", factor=4.0, original_max_position_embeddings=16),
    "Qwen3ForCausalLM": rope("dynamic", factor=2.0),
    "SmolLM3ForCausalLM": {"no_rope_layers": [1, 0]},
}


DENSE = [*PECULIAR, "Ernie4_5ForCausalLM", "GemmaForCausalLM", "OlmoForCausalLM"]


class TestConformance(Conformance):
    target = "onnx"

    @pytest.fixture(scope="class")
    @classmethod
    def base(cls, built):
        return built

    def export(self, adapter, output, **options):
        return adapterctl.export_onnx(adapter, output, **options)


@pytest.mark.parametrize("family", DENSE)
def test_each_family_gives_the_attached_logits(family, tmp_path, out):
    settings = BUILT | PECULIAR.get(family, {})
    base = Tiny("qwen2", tmp_path / "base", model_class=family, **settings)
    model = base.load(attn_implementation="eager")
    trained = base.train(tmp_path / "adapter", model=model, target_modules="all-linear")
    result = adapterctl.export_onnx(trained.folder, out, verify=False)
    assert result.exporter == "onnxruntime-genai"
    onnx.checker.check_model(out / "model.onnx")
    assert gap(graphs.logits(out), trained.logits) < 2e-5
    assert (
        gap(graphs.generator(graphs.genai_model(out)).get_logits(), trained.logits[:, -1:]) < 2e-5
    )
    assert gap(base.logits(base.load()), trained.logits) > 1e-2
    short = IDS[:, :8]  # LongRoPE rotates this in one way, and all of it in another.
    assert gap(graphs.logits(out, input_ids=short), model(short).logits.detach()) < 2e-5


def test_no_family_goes_untested():
    models = [(name, {}) for name in DENSE] + list(families.MODELS.values())
    configs = (getattr(transformers, n).config_class(**copy.deepcopy(own)) for n, own in models)
    assert {config.get_text_config().model_type for config in configs} == set(FAMILIES)


def test_a_long_context_does_not_make_the_graph_large(tmp_path, out):
    base = Tiny("llama", tmp_path / "base", max_position_embeddings=100_000, **BUILT)
    adapterctl.export_onnx(base.folder, out, verify=False)
    assert (out / "model.onnx").stat().st_size < 100_000


def test_genai_generates_what_the_attached_adapter_does(built, trained, out):
    adapterctl.export_onnx(trained.folder, out)
    generator = graphs.generator(graphs.genai_model(out))
    for _ in range(5):
        generator.generate_next_token()
    text = torch.tensor(np.array([generator.get_sequence(0)]), dtype=torch.int64)
    wanted = peft.PeftModel.from_pretrained(built.load(), trained.folder)(text).logits.detach()
    assert text[0, -5:].tolist() == wanted[0, -6:-1].argmax(-1).tolist()
    assert gap(generator.get_logits(), wanted[:, -1:]) < 1e-4
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template


def test_the_graph_has_the_usual_names_and_stores_a_tied_head_once(built, trained, out):
    adapterctl.export_onnx(trained.folder, out, verify=False)
    caches = {f"{n}.{kind}" for n in (0, 1) for kind in ("key", "value")}
    opened = graphs.session(out)
    pasts, presents = ({f"{p}.{name}" for name in caches} for p in ("past_key_values", "present"))
    assert {port.name for port in opened.get_inputs()} == {"input_ids", "attention_mask", *pasts}
    assert {port.name for port in opened.get_outputs()} == {"logits", *presents}
    stored = onnx.load(out / "model.onnx", load_external_data=False).graph.initializer
    outside = sum(np.prod(tensor.dims) for tensor in stored if tensor.external_data)
    assert outside == built.load().num_parameters()


def test_padding_on_the_left_is_an_error_and_not_a_wrong_answer(trained, out):
    adapterctl.export_onnx(trained.folder, out, verify=False)
    with pytest.raises(Exception, match="pad_on_the_right"):
        graphs.logits(out, input_ids=[[5, 6], [0, 7]], attention_mask=[[1, 1], [0, 1]])


def test_genai_stops_at_the_adapters_own_end_token(built, trained, tmp_path, out):
    adapterctl.export_onnx(trained.folder, tmp_path / "first", verify=False)
    adapter = built.train(tmp_path / "adapter").folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(built.folder)
    tokenizer.add_special_tokens({"eos_token": "?"})
    tokenizer.save_pretrained(adapter)
    assert adapterctl.export_onnx(adapter, out, verify=False).cached
    assert read_json(out / "genai_config.json")["model"]["eos_token_id"] == [2, 3]


def test_float16_merged_and_swappable(trained, out):
    result = adapterctl.export_onnx(trained.folder, out, dtype="fp16")
    found = graphs.logits(out)
    assert (result.dtype, found.dtype) == ("float16", np.float16)
    assert gap(found, trained.logits) < 5e-3
    adapterctl.export_onnx(trained.folder, out, dtype="fp16", swappable=True, force=True)
    assert gap(graphs.logits(out, adapter="adapters/support.onnx_adapter"), trained.logits) < 5e-3


def test_float16_keeps_an_update_that_nearest_rounding_would_erase(tmp_path, out):
    base = Tiny("llama", tmp_path / "base", torch.float16, **BUILT)
    adapter = base.train(tmp_path / "adapter", size=2e-5).folder
    assert adapterctl.merge(adapter, tmp_path / "nearest", rounding="nearest").kept < 0.7
    assert adapterctl.export_onnx(adapter, out, dtype="fp16", verify=False).kept > 0.9


def test_qlora_is_exported_on_its_decoded_base(trained, built, tmp_path, out):
    result = adapterctl.export_onnx(trained.folder, out, trained_on="nf4")
    adapterctl.merge(trained.folder, merged := tmp_path / "merged", trained_on="nf4")
    assert result.trained_on.startswith("NF4")
    assert gap(graphs.logits(out), built.logits(built.load(merged))) < 1e-4
    assert gap(graphs.logits(out), trained.logits) > 1e-2
    assert adapterctl.verify(out).passed


def test_a_merged_folder_is_exported_as_it_is(trained, tmp_path, out):
    adapterctl.merge(trained.folder, merged := tmp_path / "merged")
    result = adapterctl.export_onnx(merged, out)
    assert (result.adapters, result.verified) == ([], True)
    assert gap(graphs.logits(out), trained.logits) < 1e-4
    [held] = read_json(out / ".adapterctl/receipt.json")["inherited"]
    assert held["digest"] == adapterctl.inspect(trained.folder).digest
    assert adapterctl.verify(out).passed


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["input_layernorm"], "trainable_token_indices": [5, 9]},
        {"config": peft.LoHaConfig(target_modules=["k_proj"], r=2)},
    ],
)
def test_whatever_merges_is_exported(built, settings, tmp_path, out):
    trained = built.train(tmp_path / "adapter", **settings)
    adapterctl.export_onnx(trained.folder, out)
    assert gap(graphs.logits(out), trained.logits) < 1e-4


def test_of_a_bases_other_files_only_its_licence_is_published(built, trained, tmp_path, out):
    base = shutil.copytree(built.folder, tmp_path / "base")
    (base / "runs").mkdir()
    for name in ("LICENSE", "train.jsonl", "secrets.yaml", "runs/vocab.txt"):
        (base / name).write_text("mine")
    adapterctl.export_onnx(trained.folder, out, base=base, verify=False)
    found = {name: (out / name).read_bytes() for name in contents(out)}
    assert [name for name, data in found.items() if data == b"mine"] == ["LICENSE"]
    for path in (tmp_path.parent, ROOT, tempfile.gettempdir()):
        assert f"{path}/".encode() not in b"".join(found.values())


def test_the_command_prints_its_result_and_nothing_else(trained, out):
    def run(*options):
        arguments = ["export", "onnx", str(trained.folder), "-o", str(out), *options]
        return CliRunner().invoke(verbs, arguments, catch_exceptions=False)

    printed = json.loads(run("--no-verify", "--json").stdout)
    assert (printed["graphs"], printed["verified"]) == (["model.onnx"], False)
    done = run("--force")
    assert ("from the cache" in done.stdout, "within" in done.stdout) == (True, True)
    assert done.stderr == ""
    edit_json(out / "config.json", edited=True)
    assert run("--force").exit_code == 1
