"""Make a decoder's graph with onnxruntime-genai's model builder, for the families that it has."""

import copy
import json
from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from adapterctl.documents import Json, unpacked
from adapterctl.exporters.onnx.builder import coverage, padding
from adapterctl.exporters.onnx.builder.coverage import FAMILIES
from adapterctl.exporters.onnx.builder.taping import Tape
from adapterctl.exporters.onnx.editing import replace_node
from adapterctl.exporters.onnx.genai import CONFIG

EXPORTER = "onnxruntime-genai"

_OPTIONS = {"shared_embeddings": False, "windowed_kv_cache": False, "hf_token": False}
_OPSET = 23  # The first with RMSNormalization.
_TABLES = {"cache": "", "cache_global": "full_attention_", "cache_local": "sliding_attention_"}


def gap(model: Any) -> str | None:
    """Why the builder can't make it, now that transformers has filled in its config."""
    text = model.config.get_text_config()
    known = text.model_type in FAMILIES
    return coverage.gap(type(model).__name__, _settings(text) if known else text.to_dict())


def build(model: Any, dtype: str) -> tuple[ir.Model, Json]:
    """The graph, and its genai_config.json."""
    kind = ir.DataType.FLOAT16 if dtype == "F16" else ir.DataType.FLOAT
    settings = _settings(model.config.get_text_config())
    rotary = getattr(model.model, "language_model", model.model).rotary_emb
    with unpacked({}) as folder:
        config = SimpleNamespace(**settings | {"_name_or_path": str(folder)})
        config.architectures = [type(model).__name__]
        builder = _builder(model, settings)(config, kind, kind, "cpu", str(folder), dict(_OPTIONS))
        if config.model_type.startswith("gemma"):
            builder.embed_attrs["scale"] = config.hidden_size**0.5  # It rounds to two decimals.
        builder.make_model("")
        builder.make_genai_config(config, {}, str(folder))
        genai = json.loads((folder / CONFIG).read_bytes())
    genai["model"]["type"] = FAMILIES[config.model_type].runs_as
    if not coverage.is_longrope(settings):
        _compute_rotations(builder.model.graph, rotary, builder.context_length, kind)
    padding.mind(builder.model.graph)
    _standardise(builder.model, builder.head_size)
    return builder.model, genai


def _settings(config: Any) -> Json:
    """The language model's, saying in the builder's terms what it would otherwise miss."""
    # The builder would obey another family's setting, such as a window, that transformers ignores.
    own = vars(type(config)()).keys() | {"head_dim"}
    found = copy.deepcopy({name: value for name, value in vars(config).items() if name in own})
    kind = found["model_type"] = type(config).model_type
    if found.get("sliding_window") and not found.get("layer_types"):
        found["layer_types"] = ["sliding_attention"] * config.num_hidden_layers
    for name in {"layer_norm_eps", "norm_eps"} & found.keys():  # Phi's and Nemotron's.
        found["rms_norm_eps"] = found[name]
    if kind == "gemma3_text":
        found["rope_local_base_freq"] = None  # Read, and not used.
    if kind.startswith("gemma4"):
        last = config.per_layer_config[config.num_hidden_layers - 1]  # It has full attention.
        found["global_head_dim"] = last.head_dim
        found["num_global_key_value_heads"] = last.num_key_value_heads
    return found


def _builder(model: Any, settings: Json) -> Any:
    from adapterctl.exporters.onnx.builder import mending

    is_longrope = coverage.is_longrope(settings)
    name = "Phi3MiniLongRoPEModel" if is_longrope else FAMILIES[settings["model_type"]].builder

    class Builder(mending.named(name)):  # type: ignore[misc]
        def load_weights(self, path: str) -> Any:
            return model

        def is_gqa_supported(self) -> bool:
            return True  # In float16 too: its other graph for processors has no shared cache.

        def resolve_special_token_ids(self, *_: Any) -> tuple[None, None, None]:
            return None, None, None  # An adapter may bring its own, so each export fills them in.

        # The builder ignores some kinds of RoPE scaling, and its YaRN and LongRoPE are not
        # transformers'. So the model itself decides each table of rotations.

        def make_rope_init(self, config: Any) -> None:
            if config.model_type.startswith("gemma4"):
                super().make_rope_init(config)  # Which also reads the sizes of its heads.
            self.rope_attrs["multi_cache"] = defaultdict(int)  # Read for LongRoPE, and not used.

        def make_rotary_embedding_caches_from_scratch(self) -> Any:
            if not is_longrope:
                return torch.zeros(2, 2, 2)  # `_compute_rotations` replaces both.
            positions = torch.arange(self.rope_attrs["cache_length"])[None]
            return model.model.rotary_emb(torch.zeros(()), positions)

    return Builder


def _compute_rotations(graph: ir.Graph, rotary: Any, length: int, kind: ir.DataType) -> None:
    """ONNX Runtime then makes the tables as it loads. Stored, they would take up to 800 MB."""
    tape = Tape()
    positions = tape("Cast", tape("Range", 0, length, 1), to=ir.DataType.FLOAT)
    for table, layers in _TABLES.items():
        if (stored := graph.initializers.get(f"cos_{table}")) is None or not stored.uses():
            continue
        frequencies = getattr(rotary, f"{layers}inv_freq").float().numpy()
        scale = float(getattr(rotary, f"{layers}attention_scaling"))
        angles = tape("Mul", tape("Unsqueeze", positions, [1]), frequencies)
        for function in ("Cos", "Sin"):
            values = tape("Cast", tape("Mul", tape(function, angles), scale), to=kind)
            graph.initializers.pop(f"{function.lower()}_{table}").replace_all_uses_with(values)
    graph.extend(tape.nodes)


def _standardise(model: ir.Model, head_size: int) -> None:
    model.graph.sort()
    model.graph.opset_imports[""] = _OPSET
    for node in model.graph:
        if node.op_type == "SimplifiedLayerNormalization":  # The checker does not know it.
            replace_node(node, ir.node("RMSNormalization", node.inputs, node.attributes))
        for index in (3, 5) if node.op_type == "MoE" else ():
            bias = node.inputs[index]
            if bias and bias.const_value and not bias.const_value.numpy().any():
                node.replace_input_with(index, None)  # Megabytes of zeros, in every layer.
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape and value.shape[-1] == "kv_cache_dim":  # So that an empty one can be made.
            value.shape = ir.Shape([*value.shape[:3], head_size])
    passes.RemoveUnusedNodesPass()(model)
