"""What torch.export can't follow is found on one layer, before the base is downloaded."""

import pytest
import torch
import transformers

import adapterctl
from adapterctl.exporters.onnx import rehearsals, templates
from adapterctl.exporters.onnx.capture import capturing, weightless
from tests.support.files import run_cli
from tests.support.zoo import Tiny


def test_longformer_is_refused_on_its_config_alone(hub, tmp_path, out):
    base = Tiny(
        "bert", tmp_path / "base", model_class="LongformerForMaskedLM", attention_window=[4, 8]
    )
    adapter = base.train(tmp_path / "adapter").folder
    hub.publish("org/long", base.folder)
    assert "not known to" in adapterctl.inspect(adapter, base=base.folder).exports["onnx"][0]
    done = run_cli("export", "onnx", adapter, "--base", "org/long", "-o", out, env=hub.env)
    assert (done.returncode, hub.fetched) == (1, {"org/long/config.json"})
    assert "LongformerForMaskedLM can't be traced" in done.stderr
    assert "can't be traced" in adapterctl.inspect(adapter, base=base.folder).exports["onnx"][0]


def test_a_failure_by_chance_is_not_held_against_a_model(tmp_path, monkeypatch, out):
    base = Tiny("gpt2", tmp_path / "base", n_layer=3, n_inner=24)
    adapter = base.train(tmp_path / "adapter").folder

    def verdict_after(trace, error):
        monkeypatch.setattr(capturing, "_capture", trace)
        with pytest.raises(error):
            adapterctl.export_onnx(adapter, out)
        return adapterctl.inspect(adapter, base=base.folder).exports["onnx"]

    monkeypatch.setattr(templates, "traced", lambda *_: 1 / 0)  # It got past the rehearsal.
    assert not verdict_after(lambda *_: torch.empty(1 << 58), MemoryError)
    assert verdict_after(lambda *_: int("by chance"), adapterctl.InputError)
    assert not verdict_after(lambda *_: None, ZeroDivisionError)


@pytest.mark.parametrize(("damage", "depth"), [({}, 1), ({"n_head": 5}, 2)])
def test_the_copy_is_traced_unless_it_does_not_run(tiny, damage, depth, monkeypatch):
    whole, tried = tiny("gpt2").load().config.to_dict(), []
    monkeypatch.setattr(capturing, "capture", lambda source, *_: tried.append(source.config))
    weightless.obstacles("GPT2LMHeadModel", rehearsals.shallow(whole) | damage, whole)
    assert [config["n_layer"] for config in tried] == [depth]


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("t5", {"num_layers": 1, "num_decoder_layers": 1}),
        ("bart", {"encoder_layers": 1, "decoder_layers": 1}),
        ("gpt2", {"n_layer": 1}),
        (
            "gemma2",
            {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("swin", {"depths": [1, 1, 1, 1], "num_heads": [3, 6, 12, 24]}),
    ],
)
def test_a_shallow_copy_has_one_layer_of_each_kind(kind, layers):
    config = transformers.AutoConfig.for_model(kind).to_dict()
    assert layers.items() <= rehearsals.shallow(config).items()
