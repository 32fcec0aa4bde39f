"""A LoRA file for llama.cpp, and a Modelfile for Ollama."""

import re
import struct
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from adapterctl.adapters import checks
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.layout import Layout
from adapterctl.checkpoints.tensors import Float32Array, Tensor
from adapterctl.documents import Json
from adapterctl.errors import InputError, UsageError, count, install_hint, some
from adapterctl.exporters import plain
from adapterctl.exporters.tokenizers import Difference

SUFFIX = ".gguf"
FILE, MODELFILE = f"adapter{SUFFIX}", "Modelfile"
DEFAULT_FROM = "./base.gguf"

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "GemmaForCausalLM": "gemma",
    "Gemma2ForCausalLM": "gemma2",
    "Gemma3ForCausalLM": "gemma3",
    "Gemma3ForConditionalGeneration": "gemma3",  # Its language model.
    "Phi3ForCausalLM": "phi3",
}

_IN_BLOCK = {
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in ("q", "k", "v", "qkv")},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    "mlp.gate_up_proj": "ffn_up",
}
_ENDS = {"model.embed_tokens": "token_embd", "lm_head": "output"}
_BLOCK = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.(.+)")
_HEADS = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}


def _name(module: str, layout: Layout) -> str | None:
    """What llama.cpp calls a module's weight, if it can apply LoRA to it."""
    if module in _ENDS:
        # Tied, the two are one tensor there, and an update of either would fall on both.
        return None if layout.ties else f"{_ENDS[module]}.weight"
    found = _BLOCK.fullmatch(module)
    return (
        f"blk.{found[1]}.{_IN_BLOCK[found[2]]}.weight" if found and found[2] in _IN_BLOCK else None
    )


def obstacles(adapter: Adapter, binding: Binding | None) -> list[str]:
    if found := plain.method_obstacles(adapter):
        return found
    found = plain.beyond_factors(adapter, binding)
    if adapter.role.task not in (None, "CAUSAL_LM"):
        found.append(f"Its task is {adapter.role.task}, not that of a causal language model.")
    elif binding and binding.layout.architecture not in ARCHITECTURES:
        found.append(
            f"{binding.layout.architecture or 'Its base'} is not a dense model of the Llama, "
            "Mistral, Qwen, Gemma or Phi-3 families."
        )
    elif binding and (
        lost := [
            bound.place.module
            for bound in binding.bound
            if isinstance(bound.update, LowRank) and checks.changes_something(bound.entry)
            if _name(bound.place.module, binding.layout) is None
        ]
    ):
        found.append(f"llama.cpp can't update {count(len(lost), 'module')}: {some(lost)}.")
    return plain.with_way_out(adapter, found)


def base_obstacles(adapter: Adapter, trained_on: Scheme | None, tokenizer: Difference) -> list[str]:
    """Why llama.cpp can't have the base as the adapter was trained on it."""
    found = tokenizer.obstacles
    if trained_on:
        found.append(
            f"It was trained on the base in {trained_on}, which llama.cpp lacks. It does something "
            "else on the 16-bit base, for which --trained-on none exports it all the same."
        )
    return plain.with_way_out(adapter, found)


def library() -> ModuleType:
    try:
        import gguf
    except ImportError as error:
        raise InputError("GGUF needs the gguf library.", hint=install_hint("gguf")) from error
    return gguf


def _row_order(architecture: str, name: str, rows: int, config: Json) -> np.ndarray | slice:
    """llama.cpp's Llama rotates neighbouring rows together, where transformers pairs each row
    with the one half a head further on."""
    field = _HEADS.get(name.split(".")[-2])
    if architecture != "llama" or field is None:
        return slice(None)
    heads = config.get(field) or config["num_attention_heads"]
    return np.arange(rows).reshape(heads, 2, -1).swapaxes(1, 2).ravel()


def write(path: Path, binding: Binding, config: Json) -> int:
    """Returns the rank. ``config`` is the base's."""
    gguf, architecture = library(), ARCHITECTURES[str(binding.layout.architecture)]
    updates = {
        name: bound.update
        for bound in binding.bound
        if isinstance(bound.update, LowRank) and (name := _name(bound.place.module, binding.layout))
    }
    rank = max(update.rank for update in updates.values())
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, rank)  # It divides this by the rank.
    for name, update in sorted(updates.items()):
        folded = update.folded(rank)
        down = folded.down.T if update.on_embedding else folded.down  # A token is a row there.
        up = folded.up[_row_order(architecture, name, len(folded.up), config)]
        writer.add_tensor(f"{name}.lora_a", np.ascontiguousarray(down))
        writer.add_tensor(f"{name}.lora_b", np.ascontiguousarray(up))
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
    return rank


def read(path: Path, layout: Layout, config: Json) -> tuple[Json, dict[str, Tensor]]:
    """The config and tensors of the PEFT adapter that a file from `write` amounts to."""
    try:
        with np.errstate(all="ignore"):
            return _as_peft(path, layout, config)
    except (ValueError, LookupError, OverflowError) as error:  # GGUFReader raises these too.
        raise InputError(f"{path} is damaged: {str(error)[:200]}.") from error


def _opened(path: Path, architecture: str, most_tensors: int) -> Any:
    """GGUFReader goes on reading an array past the file's end, so it gets only our own fields."""
    gguf = library()

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value)) + value.encode()

    keys, kinds = gguf.Keys, gguf.GGUFValueType
    fields = {keys.General.ARCHITECTURE: architecture, keys.General.TYPE: "adapter"}
    fields |= {keys.Adapter.TYPE: "lora"}
    wanted = struct.pack("<Q", len(fields) + 1)
    for key, value in fields.items():
        wanted += text(key) + struct.pack("<I", kinds.STRING) + text(value)
    wanted += text(keys.Adapter.LORA_ALPHA) + struct.pack("<I", kinds.FLOAT32)
    with path.open("rb") as file:
        head = file.read(16 + len(wanted))  # The magic, the version and the tensors' count lead.
    if head[16:] != wanted or not 0 < int.from_bytes(head[8:16], "little") <= most_tensors:
        raise ValueError(f"its header is not that of an exported adapter for {architecture}")
    return gguf.GGUFReader(path)


def _as_peft(path: Path, layout: Layout, config: Json) -> tuple[Json, dict[str, Tensor]]:
    architecture = ARCHITECTURES[str(layout.architecture)]
    reader = _opened(path, architecture, 2 * len(layout.parameters))
    stored: dict[str, Float32Array] = {tensor.name: tensor.data for tensor in reader.tensors}
    if sum(values.nbytes for values in stored.values()) > path.stat().st_size:
        raise ValueError("its tensors overlap")
    rank = reader.tensors[-1].data.shape[-1]  # The last is a lora_b.
    tensors: dict[str, Tensor] = {}
    for weight, parameter in layout.parameters.items():
        module = weight.removesuffix(".weight")
        if f"{(name := _name(module, layout))}.lora_a" not in stored:
            continue
        down, rotated = (np.array(stored.pop(f"{name}.lora_{side}", ())) for side in "ab")
        outputs, inputs = parameter.matrix_shape
        shape = (inputs, rank) if name == "token_embd.weight" else (rank, inputs)
        if (down.shape, rotated.shape) != (shape, (outputs, rank)):
            raise ValueError(f"the factors of {name} do not fit {module}")
        up = np.empty_like(rotated)
        up[_row_order(architecture, str(name), len(up), config)] = rotated
        pair = {"lora_A.weight": down, "lora_B.weight": up}
        if name == "token_embd.weight":
            pair = {"lora_embedding_A": down.T, "lora_embedding_B": up}
        tensors |= {f"{module}.{key}": Tensor.of(values) for key, values in pair.items()}
    if stored:
        raise ValueError(f"the base has no place for {some(stored)}")
    alpha = reader.fields[library().Keys.Adapter.LORA_ALPHA].contents()
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": alpha}, tensors


def is_file(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def modelfile(source: str, file: str) -> bytes:
    """``source`` is the base as Ollama knows it."""
    for command, text in (("FROM", source), ("ADAPTER", f"./{file}")):
        if not re.fullmatch(r"[\w./~][\w./:@~+-]*", text):
            raise UsageError(
                f"{text[:80]!r} can't follow {command} in a Modelfile.",
                hint="Give a name of letters, digits and ._-+:@~/ alone, with no spaces.",
            )
    comment = "# FROM must be the model that the adapter was trained on."
    return f"{comment}\nFROM {source}\nADAPTER ./{file}\n".encode()
