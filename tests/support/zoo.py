"""Tiny models of real architectures, adapters made for them by PEFT, and PEFT as the oracle."""

import copy
import functools
from dataclasses import dataclass, field
from pathlib import Path

import peft
import torch
import transformers as tf

import adapterctl
from adapterctl.checkpoints.checkpoint import Stamp
from tests.support.files import assert_unmerges

VOCABULARY = 72

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_TEXT_ENCODER = _ENCODER | {"vocab_size": VOCABULARY, "max_position_embeddings": 64}
_VISION = _ENCODER | {"image_size": 8, "patch_size": 4}
_ROUTING = {"num_experts_per_tok": 2}
_PROJECTIONS = ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj"]
_ATTENTION = ["q_proj", "v_proj", "o_proj"]
_IMAGE_TOKEN = VOCABULARY - 1


@dataclass(frozen=True)
class Family:
    model_class: str
    settings: dict
    targets: list
    task: str | None = "CAUSAL_LM"
    embedding: str | None = "embed_tokens"
    head: str | None = "lm_head"
    norm: str = "input_layernorm"
    inputs: dict = field(default_factory=dict)


def _pixels(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


IDS = torch.randint(3, VOCABULARY - 8, (1, 24), generator=torch.Generator().manual_seed(0))
IDS[0, :3] = torch.tensor([5, 9, 11])
_WITH_IMAGE = torch.cat([IDS[:, :4], torch.full((1, 4), _IMAGE_TOKEN), IDS[:, 4:]], dim=1)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}, _PROJECTIONS),
    "qwen2": Family("Qwen2ForCausalLM", _DECODER, _PROJECTIONS),
    "qwen3": Family("Qwen3ForCausalLM", _DECODER, _PROJECTIONS),
    "gemma3": Family("Gemma3ForCausalLM", _DECODER, _PROJECTIONS),
    "phi3": Family("Phi3ForCausalLM", _DECODER, ["qkv_proj", "o_proj", "down_proj"]),
    "gpt2": Family(
        "GPT2LMHeadModel",
        {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
        | {"bos_token_id": 1, "eos_token_id": 2},
        ["c_attn", "c_proj", "c_fc"],
        embedding="wte",
        norm="ln_1",
    ),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        _TEXT_ENCODER,
        ["query_key_value", "dense", "dense_4h_to_h"],
        embedding="embed_in",
    ),
    "mixtral": Family(
        "MixtralForCausalLM", _DECODER | _ROUTING | {"num_local_experts": 3}, _ATTENTION
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _DECODER | _ROUTING | {"num_experts": 3, "moe_intermediate_size": 16},
        _ATTENTION,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _DECODER | _ROUTING | {"num_local_experts": 3, "intermediate_size": 32},
        _ATTENTION,
    ),
    "llava": Family(
        "LlavaForConditionalGeneration",
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _VISION | {"model_type": "clip_vision_model"},
            "image_token_index": _IMAGE_TOKEN,
            "vision_feature_layer": -1,
        },
        ["q_proj", "v_proj", "down_proj", "linear_1"],
        inputs={"input_ids": _WITH_IMAGE, "pixel_values": _pixels(1, 3, 8, 8)},
    ),
    "qwen2_vl": Family(
        "Qwen2VLForConditionalGeneration",
        {
            "text_config": _DECODER
            | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            "vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2}
            | {"patch_size": 2},
            "image_token_id": _IMAGE_TOKEN,
            "vision_start_token_id": int(IDS[0, 3]),
        },
        ["q_proj", "v_proj", "down_proj", "qkv"],
        inputs={
            "input_ids": _WITH_IMAGE,
            "mm_token_type_ids": (_WITH_IMAGE == _IMAGE_TOKEN).int(),
            "pixel_values": _pixels(16, 24),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
        },
    ),
    "t5": Family(
        "T5ForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 2}
        | {"num_heads": 4, "decoder_start_token_id": 0},
        ["q", "v", "wo"],
        task="SEQ_2_SEQ_LM",
        norm="final_layer_norm",
        inputs={"input_ids": IDS, "decoder_input_ids": IDS},
    ),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        {"vocab_size": VOCABULARY, "d_model": 32, "num_mel_bins": 6, "max_source_positions": 8}
        | {"encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 40}
        | {"decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 40}
        | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        | {"max_target_positions": 64, "begin_suppress_tokens": None},
        ["q_proj", "v_proj", "fc2"],
        task=None,
        head="proj_out",
        norm="self_attn_layer_norm",
        inputs={"input_features": _pixels(1, 6, 16), "decoder_input_ids": IDS},
    ),
    **{
        name: Family(
            model_class,
            _TEXT_ENCODER,
            ["query", "value", "output.dense"],
            task=None,
            embedding="word_embeddings",
            head="decoder",
            norm="embeddings.LayerNorm",
        )
        for name, model_class in {
            "bert": "BertForMaskedLM",
            "roberta": "RobertaForMaskedLM",
        }.items()
    },
    "vit": Family(
        "ViTForImageClassification",
        _VISION | {"num_labels": 5},
        ["q_proj", "v_proj", "fc2"],
        task=None,
        embedding=None,
        head="classifier",
        norm="layernorm_before",
        inputs={"pixel_values": _pixels(2, 3, 8, 8)},
    ),
}

OTHER_FAMILIES = {
    "wav2vec2": Family(
        "Wav2Vec2ForCTC",
        _ENCODER
        | {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (2, 2)}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        ["q_proj", "conv_layers.1.conv"],
        task=None,
        inputs={"input_values": _pixels(1, 200)},
    ),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": _DECODER
            | _ROUTING
            | {"num_experts": 3, "moe_intermediate_size": 24}
            | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
            "vision_config": {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
            | {"intermediate_size": 16, "out_hidden_size": 32, "num_position_embeddings": 4}
            | {"deepstack_visual_indexes": []},
        },
        _ATTENTION,
    ),
    "mllama": Family(
        "MllamaForConditionalGeneration",
        {
            "text_config": _DECODER | {"cross_attention_layers": [1]},
            "vision_config": {"hidden_size": 16, "intermediate_size": 16, "attention_heads": 2}
            | {"num_hidden_layers": 1, "num_global_layers": 1, "intermediate_layers_indices": [0]}
            | {"image_size": 8, "patch_size": 4, "vision_output_dim": 32},
            "image_token_index": VOCABULARY,
        },
        ["down_proj"],
    ),
    "distilbert": Family(
        "DistilBertForMaskedLM",
        {"vocab_size": VOCABULARY, "dim": 32, "hidden_dim": 40, "n_layers": 2, "n_heads": 4},
        ["q_lin", "v_lin"],
        task=None,
    ),
}


def shake(parameters, size, seed):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in parameters:
            parameter += size * torch.randn(parameter.shape, generator=generator)


@dataclass
class Trained:
    """An adapter's folder, and what the model computed with it attached."""

    folder: Path
    logits: torch.Tensor
    model_class: type


class Tiny:
    def __init__(self, name, folder, dtype=torch.float32, save=None, **settings):
        self.family, self.folder = (FAMILIES | OTHER_FAMILIES)[name], folder
        self.model_class = getattr(tf, settings.pop("model_class", self.family.model_class))
        config = self.model_class.config_class(**copy.deepcopy(self.family.settings | settings))
        torch.manual_seed(0)
        model = self.model_class(config)
        shake(model.parameters(), 0.05, seed=0)  # Biases and norms start as zeros and ones.
        model.to(dtype).save_pretrained(folder, **(save or {}))
        self._loaded = functools.lru_cache(1)(lambda stamps: self.load(self.folder))
        self._unadapted = functools.lru_cache(1)(lambda stamps: self.logits(self.load()))

    def _stamps(self):
        """Some tests edit the base's files, and what was loaded from them is then stale."""
        return tuple(Stamp.of(path) for path in sorted(self.folder.iterdir()))

    def load(self, folder=None, model_class=None, **settings):
        if not (folder or model_class or settings):  # Copying is quicker than loading.
            return copy.deepcopy(self._loaded(self._stamps()))
        kind = model_class or self.model_class
        return kind.from_pretrained(folder or self.folder, dtype=torch.float32, **settings).eval()

    def logits(self, model):
        with torch.no_grad():
            return model(**(self.family.inputs or {"input_ids": IDS}))[0]

    def train(self, folder, config=None, *, model=None, size=0.05, seed=1, save=None, **lora):
        """Stand in for training: move every trainable parameter at random, and save."""
        if config is None:
            defaults = {"r": 4, "lora_alpha": 6, "target_modules": self.family.targets}
            config = peft.LoraConfig(**{"task_type": self.family.task} | defaults | lora)
        model = model or self.load()
        torch.manual_seed(seed)
        attached = peft.get_peft_model(model, config).eval()
        shake([p for p in attached.parameters() if p.requires_grad], size, seed)
        attached.save_pretrained(folder, **(save or {}))
        return Trained(folder, self.logits(attached), type(model))

    def assert_behaves_like(self, merged, trained, tolerance=1e-4):
        """The folder loads whole and computes the adapter's logits, which the base does not."""
        model, report = trained.model_class.from_pretrained(
            merged, dtype=torch.float32, output_loading_info=True
        )
        assert not report["missing_keys"]
        assert distance(self.logits(model.eval()), trained.logits) < tolerance
        unadapted = self._unadapted(self._stamps())
        if unadapted.shape == trained.logits.shape:
            assert distance(unadapted, trained.logits) > 10 * tolerance

    def assert_merges(self, trained, out, **options):
        """Merge, compare with the attached adapter, verify, and unmerge."""
        result = adapterctl.merge(trained.folder, out, **options)
        self.assert_behaves_like(out, trained)
        assert adapterctl.verify(out).passed
        assert_unmerges(out, self.folder)
        return result


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())
