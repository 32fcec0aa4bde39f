"""What torch.export can't follow is found on one layer, before the base is downloaded."""

import huggingface_hub
import pytest
import transformers

import adapterctl
from adapterctl.exporters.onnx import capturing, rehearsals, trials
from adapterctl.parallel import Workers
from tests.support.zoo import Tiny


@pytest.fixture
def remote(hub, monkeypatch):
    """The loopback Hub, for calls in this process."""
    for name in ("HF_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.setenv(name, hub.env[name])
    settings = {"ENDPOINT": hub.url, "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"]}
    settings |= {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}
    for name, value in settings.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    return hub


def test_longformer_is_refused_on_its_config_alone(remote, tmp_path, monkeypatch, out):
    def counting(source, *arguments):
        depths.append(source.config["num_hidden_layers"])
        return capture(source, *arguments)

    settings = {"model_class": "LongformerForMaskedLM", "attention_window": [4, 8]}
    base, capture, depths = Tiny("bert", tmp_path / "base", **settings), capturing.capture, []
    adapter = base.train(tmp_path / "adapter").folder
    remote.publish("org/long", base.folder)
    monkeypatch.setattr(capturing, "capture", counting)
    with pytest.raises(adapterctl.InputError, match="LongformerForMaskedLM can't be traced"):
        adapterctl.export_onnx(adapter, out, base="org/long")
    assert (remote.fetched, depths) == ({"org/long/config.json"}, [1])
    assert "can't be traced" in adapterctl.inspect(adapter, base=base.folder).exports["onnx"][0]


def test_an_adapter_that_cannot_be_swapped_is_worth_no_download(remote, llama, tmp_path, out):
    adapter = llama.train(tmp_path / "adapter", use_dora=True).folder
    with pytest.raises(adapterctl.InputError, match="DoRA"):
        adapterctl.export_onnx(adapter, out, base="org/base", swappable=True)
    assert remote.fetched == {"org/base/config.json"}


def test_a_copy_that_does_not_run_is_not_held_against_the_model(tiny, monkeypatch):
    whole, tried = tiny("gpt2").load().config.to_dict(), []
    monkeypatch.setattr(capturing, "capture", lambda source, *_: tried.append(source.config))
    with Workers(1) as workers:
        assert not trials.obstacles("GPT2LMHeadModel", whole | {"n_head": 5}, whole, workers)
    assert [config["n_head"] for config in tried] == [4]


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("t5", {"num_layers": 1, "num_decoder_layers": 1}),
        ("bart", {"encoder_layers": 1, "decoder_layers": 1}),
        ("gpt2", {"n_layer": 1}),
        ("gemma2", {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
        ("swin", {"depths": [1, 1, 1, 1], "num_heads": [3, 6, 12, 24]}),
    ],
)
def test_a_shallow_copy_has_one_layer_of_each_kind(kind, layers):
    config = transformers.AutoConfig.for_model(kind).to_dict()
    assert layers.items() <= rehearsals.shallow(config).items()
