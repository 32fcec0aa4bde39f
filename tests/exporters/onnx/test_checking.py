"""Break the export in the ways that exports break, and see that nothing is published."""

import dataclasses
import itertools

import onnx
import pytest
import transformers

import adapterctl
from adapterctl.exporters.onnx import swapping, templates
from adapterctl.exporters.onnx.checks import windows
from adapterctl.exporters.onnx.weights import writing
from tests.support.files import edit_json, read_json
from tests.support.graphs import BUILT
from tests.support.zoo import Tiny

DTYPES = ("float32", "float16")


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    """An adapter on a base with Mistral's window, whose sound exports have passed."""
    folder = tmp_path_factory.mktemp("windowed")
    settings = BUILT | {"sliding_window": 4096, "max_position_embeddings": 8192}
    base = Tiny("qwen2", folder / "base", model_class="MistralForCausalLM", **settings)
    adapter = base.train(folder / "adapter").folder
    for dtype in DTYPES:
        adapterctl.export_onnx(adapter, folder / dtype, dtype=dtype)
    return adapter


@pytest.fixture
def damage(monkeypatch):
    """Has the data file written from steps that went through a function."""

    def install(change):
        write = writing.write

        def damaged(merger, *arguments):
            steps = {name: list(map(change, own)) for name, own in merger.source.steps.items()}
            write(writing.Merger(dataclasses.replace(merger.source, steps=steps)), *arguments)

        monkeypatch.setattr(writing, "write", damaged)

    return install


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"quantize": "int4"}])
def test_the_base_alone_fails_however_faint_the_adapter(built, options, damage, tmp_path, out):
    adapter = built.train(tmp_path / "adapter", size=2e-3 if "dtype" in options else 2e-5).folder
    assert adapterctl.export_onnx(adapter, tmp_path / "sound", **options).verified
    damage(lambda step: dataclasses.replace(step, terms=()))
    with pytest.raises(adapterctl.RefusedError, match="of the adapter's effect") as failure:
        adapterctl.export_onnx(adapter, out, **options)
    assert failure.value.exit_code == 3
    assert not out.exists()


def test_one_dead_module_fails_every_case(trained, damage, out):
    dead = "model.layers.1.mlp.up_proj.weight"
    damage(lambda step: dataclasses.replace(step, terms=()) if step.name == dead else step)
    with pytest.raises(adapterctl.RefusedError) as failure:
        adapterctl.export_onnx(trained.folder, out)
    for case in ("a padded batch", "one row", "decoded from the cache", "continued from the cache"):
        assert case in str(failure.value)


def test_an_adapters_file_with_its_neighbours_factors_fails(built, trained, monkeypatch, out):
    other = built.train(out.with_name("other"), seed=5)
    write, seen = swapping.write, []

    def first_again(template, adapted, *arguments):
        seen.append(adapted)
        return write(template, seen[0], *arguments)

    monkeypatch.setattr(swapping, "write", first_again)
    with pytest.raises(adapterctl.RefusedError) as failure:
        adapterctl.export_onnx([trained.folder, other.folder], out, swappable=True)
    assert {problem.partition(":")[0] for problem in failure.value.problems} == {"other"}


def test_no_verify_is_on_the_receipt_and_verify_makes_up_for_it(trained, damage, out):
    damage(lambda step: dataclasses.replace(step, terms=()))
    assert not adapterctl.export_onnx(trained.folder, out, verify=False).verified
    assert read_json(out / ".adapterctl/receipt.json")["settings"]["verify"] is False
    with pytest.raises(adapterctl.VerificationError) as failure:
        adapterctl.verify(out)
    assert failure.value.result.strength == pytest.approx(0, abs=1e-3)


def test_a_weight_that_overflows_float16_stops_every_thread(built, tmp_path, out):
    adapter = built.train(tmp_path / "adapter", size=500, target_modules=["o_proj"]).folder
    with pytest.raises(adapterctl.InputError, match=r"o_proj.weight overflows.*--dtype float32"):
        adapterctl.export_onnx(adapter, out, dtype="fp16", threads=3, verify=False)
    assert list(tmp_path.iterdir()) == [adapter]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("error", [-1, 1, 4000])
def test_a_window_of_another_size_fails(windowed, error, dtype, tmp_path, monkeypatch):
    def resized(*arguments):
        template = edited(*arguments)
        model = onnx.ModelProto.FromString((graph := template.graphs["model.onnx"]).model)
        for attribute in (a for node in model.graph.node for a in node.attribute):
            if attribute.name == "local_window_size":
                attribute.i += error
        graph = dataclasses.replace(graph, model=model.SerializeToString())
        return dataclasses.replace(template, graphs={"model.onnx": graph})

    edited = templates.edited
    monkeypatch.setattr(templates, "edited", resized)
    with pytest.raises(adapterctl.RefusedError) as failure:
        adapterctl.export_onnx(windowed, tmp_path / "out", dtype=dtype)
    assert all("past the window" in problem for problem in failure.value.problems)
    assert "another size" in failure.value.problems[-1]


def test_an_encoders_text_outgrows_its_window():
    config = transformers.ModernBertConfig(local_attention=128)
    assert windows.extra_tokens(config, 24) == 64
    assert windows.extra_tokens(transformers.BertConfig(), 24) == 0


def test_a_damaged_receipt_is_named(trained, out):
    adapterctl.export_onnx(trained.folder, out, swappable=True, verify=False)
    sound = read_json(path := out / ".adapterctl/receipt.json")
    fields = {"settings": ("dtype", "quantize", "swappable"), "results": ("names",)}
    for section, names in fields.items():
        for name, value in itertools.product(names, ("int3", [], ["a", "b"], [1], {"a": 1}, -7)):
            edit_json(path, **sound | {section: sound[section] | {name: value}})
            with pytest.raises(
                adapterctl.InputError, match=rf"(?s)receipt.json is damaged.*{name}"
            ):
                adapterctl.verify(out)
