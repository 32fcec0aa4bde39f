import shutil

import pytest
from transformers import AutoTokenizer

import adapterctl
from tests.support import graphs
from tests.support.files import contents, edit_tensors, read_json
from tests.support.graphs import BUILT, gap
from tests.support.zoo import Tiny


@pytest.fixture(scope="module")
def runs(built, trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    patterns = {"rank_pattern": {"k_proj": 7}, "alpha_pattern": {"layers.1.self_attn.q_proj": 30}}
    tables = {"target_modules": ["embed_tokens", "lm_head"]}
    return {
        "support": trained,
        "patterns": built.train(
            folder / "patterns", target_modules="all-linear", use_rslora=True, seed=2, **patterns
        ),
        "tables": built.train(folder / "tables", save={"save_embedding_layers": False}, **tables),
    }


def test_genai_switches_between_adapters_and_the_base(built, runs, out):
    result = adapterctl.export_onnx([run.folder for run in runs.values()], out, swappable=True)
    model = graphs.genai_model(out)
    adapters = graphs.genai_adapters(model)
    for found in result.adapters:
        adapters.load(str(out / found.files[0]), found.name)
    wanted = {name: run.logits for name, run in runs.items()} | {None: built.logits(built.load())}
    for name in (*wanted, "support"):
        logits = graphs.generator(model, adapters, name).get_logits()
        assert [n for n in wanted if gap(logits, wanted[n][:, -1:]) < 1e-4] == [name]
    assert adapterctl.verify(out).passed


def test_a_later_adapter_fits_an_earlier_graph(built, runs, tmp_path, out):
    adapterctl.export_onnx([], out, base=built.folder, swappable=True)
    later = tmp_path / "later"
    adapterctl.export_onnx(runs["patterns"].folder, later, swappable=True, verify=False)
    for name in ("model.onnx", "model.onnx.data"):
        assert contents(later)[name] == contents(out)[name]
    found = graphs.logits(out, adapter=later / "adapters/patterns.onnx_adapter")
    assert gap(found, runs["patterns"].logits) < 1e-5


@pytest.mark.parametrize("other", ["weights", "quantised"])
def test_a_file_for_another_base_of_the_same_shape_is_refused(built, trained, other, tmp_path, out):
    adapterctl.export_onnx(trained.folder, out, swappable=True, verify=False)
    options = {"base": built.folder, "trained_on": "nf4"}
    if other == "weights":
        options = {"base": shutil.copytree(built.folder, tmp_path / "base")}
        weights = options["base"] / "model.safetensors"
        edit_tensors(weights, lambda found: found["model.norm.weight"].add_(1))
    adapterctl.export_onnx([], graph := tmp_path / "graph", swappable=True, verify=False, **options)
    file = out / "adapters/support.onnx_adapter"
    with pytest.raises(Exception, match="made_for_base_"):
        graphs.logits(graph, adapter=file)
    adapters = graphs.genai_adapters(model := graphs.genai_model(graph))
    adapters.load(str(file), "support")
    with pytest.raises(RuntimeError, match="made_for_base_"):
        graphs.generator(model, adapters, "support")


def test_a_fused_layer_that_the_graph_splits_gets_its_share_of_the_factors(tmp_path, out):
    base = Tiny("phi3", tmp_path / "base", **BUILT)
    trained = base.train(tmp_path / "run", target_modules=["qkv_proj", "gate_up_proj"])
    adapterctl.export_onnx(trained.folder, out, swappable=True, verify=False)
    assert gap(graphs.logits(out, adapter="adapters/run.onnx_adapter"), trained.logits) < 1e-5


def test_an_adapter_with_its_own_tokenizer_keeps_it(built, runs, tmp_path, out):
    chat = shutil.copytree(runs["patterns"].folder, tmp_path / "chat")
    tokenizer = AutoTokenizer.from_pretrained(built.folder, eos_token="?", chat_template="mine")
    tokenizer.save_pretrained(chat)
    adapterctl.export_onnx([chat, runs["support"].folder], out, swappable=True, verify=False)
    own, shared = (AutoTokenizer.from_pretrained(f) for f in (out / "adapters/chat", out))
    assert (own.chat_template, own.eos_token, shared.eos_token) == ("mine", "?", "</s>")
    assert read_json(out / "genai_config.json")["model"]["eos_token_id"] == [2, 3]
    assert not (out / "adapters/support").exists()


def test_an_adapter_with_no_record_shares_a_quantised_base_when_told_to(runs, tmp_path, out):
    qlora = shutil.copytree(runs["patterns"].folder, tmp_path / "qlora")
    (qlora / "trl.yaml").write_text("load_in_4bit: true")
    both = [qlora, runs["support"].folder]
    adapterctl.export_onnx(both, out, swappable=True, trained_on="nf4", verify=False)
    assert adapterctl.verify(out).passed


def test_names_are_safe_and_apart(runs, tmp_path, out):
    folders = [tmp_path / "a/final", tmp_path / "b/Final", tmp_path / "me@work/$(rm) .. ü"]
    for run, folder in zip(runs.values(), folders, strict=True):
        shutil.copytree(run.folder, folder)
    first, second, third = adapterctl.export_onnx(
        folders, out, swappable=True, verify=False
    ).adapters
    assert (first.name, second.name) == (
        f"final-{first.digest[:12]}",
        f"Final-{second.digest[:12]}",
    )
    assert third.files == ["adapters/rm.onnx_adapter"]
