"""The families that go through torch.onnx. Each is traced once, and then comes from the cache."""

import dataclasses
import functools
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import scipy.io.wavfile
import torch
import transformers
from torch.onnx._internal.exporter import _registration

import adapterctl
from adapterctl.exporters.onnx.capture import standins
from adapterctl.exporters.onnx.tracer import interfaces
from tests.support import graphs
from tests.support.files import ROOT
from tests.support.graphs import gap
from tests.support.zoo import IDS, Tiny

ONE_LAYER = {
    "gpt2": {"n_layer": 1},
    "t5": {"num_layers": 1},
    "whisper": {"max_source_positions": 1500, "num_mel_bins": 80, "encoder_attention_heads": 1},
    **dict.fromkeys(("roberta", "vit"), {"num_hidden_layers": 1}),  # noqa: RUF024
}


@pytest.fixture(scope="module", autouse=True)
def _operators_listed_once():
    """torch.onnx would compile its library of operators again for each graph."""
    module = _registration.onnxscript_apis
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "get_torchlib_ops", functools.cache(module.get_torchlib_ops))
        yield


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    @functools.cache
    def make(name):
        base = Tiny(name, tmp_path_factory.mktemp(name), **ONE_LAYER[name])
        if name == "whisper":
            features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
            inputs = base.family.inputs | {"input_features": features}
            base.family = dataclasses.replace(base.family, inputs=inputs)
            letters = {letter: index for index, letter in enumerate(["<|endoftext|>", *"abcdef"])}
            transformers.WhisperTokenizer(letters, []).save_pretrained(base.folder)
        return base

    return make


def classifier(base, folder, labels=3, **settings):
    model = base.load(model_class=transformers.RobertaForSequenceClassification, num_labels=labels)
    targets = ["query", "value"]
    run = base.train(folder, model=model, task_type="SEQ_CLS", target_modules=targets, **settings)
    model.config.id2label = {index: f"{folder.name}{index}" for index in range(labels)}
    model.config.save_pretrained(folder)
    return run


def test_gpt2_decodes_from_its_cache_and_in_genai(small, tmp_path, out):
    trained = small("gpt2").train(tmp_path / "adapter")
    assert adapterctl.export_onnx(trained.folder, out).exporter == "torch.onnx"
    first = graphs.run(out, input_ids=IDS[:, :-1])
    past = {name.replace("present", "past_key_values"): v for name, v in first.items()}
    rest = {"attention_mask": np.ones_like(IDS), "position_ids": [[IDS.shape[1] - 1]]}
    last = graphs.logits(out, input_ids=IDS[:, -1:], **past, **rest)
    assert gap(np.hstack([first["logits"], last]), trained.logits) < 1e-5
    generator = graphs.generator(graphs.genai_model(out))
    assert gap(generator.get_logits(), trained.logits[:, -1:]) < 1e-5
    generator.generate_next_token()
    wanted = graphs.logits(out, input_ids=np.array([generator.get_sequence(0)], np.int64))
    assert gap(generator.get_logits(), wanted[:, -1:]) < 1e-5
    for path in (ROOT, transformers.__path__[0]):
        assert str(path).encode() not in (out / "model.onnx").read_bytes()


def test_layers_that_are_stored_transposed_swap_and_quantise(small, tmp_path, out):
    trained = small("gpt2").train(tmp_path / "run")
    adapterctl.export_onnx(trained.folder, out, swappable=True, verify=False)
    assert gap(graphs.logits(out, adapter="adapters/run.onnx_adapter"), trained.logits) < 1e-5
    result = adapterctl.export_onnx(trained.folder, out, quantize="int8", force=True)
    assert 1e-4 < gap(graphs.logits(out), trained.logits) < 0.03
    assert 1e-3 < result.error < 0.1


def test_a_classifier_gets_its_new_head(small, tmp_path, out):
    trained = classifier(small("roberta"), tmp_path / "adapter")
    adapterctl.export_onnx(trained.folder, out)
    assert gap(graphs.logits(out), trained.logits) < 1e-6
    assert len(transformers.AutoConfig.from_pretrained(out).id2label) == 3
    adapterctl.merge(trained.folder, tmp_path / "merged")
    assert adapterctl.export_onnx(tmp_path / "merged", out, force=True).cached
    assert gap(graphs.logits(out), trained.logits) < 1e-6


def test_classifiers_swap_their_heads_and_biases_too(small, tmp_path, out):
    base = small("roberta")
    runs = {
        "a": classifier(base, tmp_path / "a"),
        "b": classifier(base, tmp_path / "b", bias="all"),
    }
    adapterctl.export_onnx([run.folder for run in runs.values()], out, swappable=True)
    for name, run in runs.items():
        assert gap(graphs.logits(out, adapter=f"adapters/{name}.onnx_adapter"), run.logits) < 1e-6
        assert (
            transformers.AutoConfig.from_pretrained(out / "adapters" / name).id2label[2]
            == f"{name}2"
        )
    assert transformers.AutoConfig.from_pretrained(out).id2label[2] == "LABEL_2"
    other = classifier(base, tmp_path / "c", labels=4)
    with pytest.raises(adapterctl.InputError, match="differ in the shape of classifier"):
        adapterctl.export_onnx([runs["a"].folder, other.folder], tmp_path / "no", swappable=True)


def test_a_table_that_no_checkpoint_holds_is_worked_out(tmp_path):
    base = Tiny("whisper", tmp_path, model_class="MarianMTModel", max_position_embeddings=16)
    loaded, name = base.load(), "model.encoder.embed_positions.weight"
    shapes = {n: t.shape for n, t in loaded.state_dict().items() if "embed_positions" not in n}
    config = loaded.config.to_dict()
    source = SimpleNamespace(architecture="MarianMTModel", config=config, shapes=shapes, experts={})
    assert standins.build(source, "F32").get_parameter(name).equal(loaded.get_parameter(name))


def test_a_detector_keeps_its_boxes():
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.YolosConfig(image_size=[16, 16], num_detection_tokens=2, **sizes)
    [found] = interfaces.of(transformers.YolosForObjectDetection(config), None).values()
    assert list(found.call(found.examples)) == ["logits", "pred_boxes"]


def test_a_vision_encoder_takes_any_batch(small, tmp_path, out):
    base = small("vit")
    trained = base.train(tmp_path / "adapter", target_modules=["q_proj", "fc2", "projection"])
    adapterctl.export_onnx(trained.folder, out)
    pixels = base.family.inputs["pixel_values"].repeat(3, 1, 1, 1)[:5]
    assert gap(graphs.logits(out, pixel_values=pixels)[2:4], trained.logits) < 1e-5


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_an_encoder_decoder_is_a_pair_of_graphs(small, family, tmp_path, out):
    base = small(family)
    trained = base.train(tmp_path / "run")

    def translate(encoder=None, decoder=None):
        encoded = graphs.run(out, "encoder_model.onnx", encoder, **base.family.inputs)
        context = {"graph": "decoder_model.onnx", "adapter": decoder}
        context["encoder_hidden_states"] = encoded["last_hidden_state"]
        context["encoder_attention_mask"] = np.ones_like(IDS)
        first = graphs.run(out, input_ids=IDS[:, :9], **context)
        past = {name.replace("present", "past_key_values"): v for name, v in first.items()}
        context["encoder_hidden_states"] *= 0  # From here on, the cache has all that it needs.
        rest = graphs.logits(out, input_ids=IDS[:, 9:], **context, **past)
        return np.hstack([first["logits"], rest])

    result = adapterctl.export_onnx(trained.folder, out)
    assert result.graphs[:2] == ["encoder_model.onnx", "decoder_model.onnx"]
    assert gap(translate(), trained.logits) < 1e-5
    result = adapterctl.export_onnx(trained.folder, out, swappable=True, force=True, verify=False)
    assert gap(translate(*result.adapters[0].files[:2]), trained.logits) < 1e-5
    assert gap(translate(), base.logits(base.load())) < 1e-5
    assert not (out / "genai_config.json").exists()  # It would run the base, whatever is active.


def test_genai_transcribes_with_whisper(small, tmp_path, out):
    base = small("whisper")
    trained = base.train(tmp_path / "run")
    adapterctl.export_onnx(trained.folder, out, verify=False)
    model, noise = graphs.genai_model(out), np.random.default_rng(0).normal(0, 3000, 480_000)
    scipy.io.wavfile.write(tmp_path / "noise.wav", 16_000, sound := noise.astype(np.int16))
    generator, features = graphs.transcriber(model, tmp_path / "noise.wav", "fade")
    extract = transformers.WhisperFeatureExtractor()
    usual = extract(sound / 2**15, sampling_rate=16_000).input_features
    assert gap(features[..., 2:-2], usual[..., 2:-2]) < 1e-3  # It pads the ends in another way.
    found = []
    for _ in range(3):
        found.append(generator.get_logits().copy())
        generator.generate_next_token()
    inputs = {"input_features": torch.tensor(features)}
    inputs["decoder_input_ids"] = torch.tensor(generator.get_sequence(0)[None, :-1]).long()
    with torch.no_grad():
        plain = (loaded := base.load())(**inputs).logits[:, -3:]
        wanted = peft.PeftModel.from_pretrained(loaded, trained.folder)(**inputs).logits[:, -3:]
    assert gap(np.hstack(found), wanted) < 1e-5 < 1e-2 < gap(plain, wanted)
    empty = {"past_key_values.0.encoder.key": np.zeros((1, 4, 0, 8), np.float32)}
    with pytest.raises(Exception, match="Got: 0 Expected: 1500"):
        graphs.run(out, "decoder_with_past_model.onnx", **empty)
