"""Restate an mlx-lm adapter in PEFT's terms."""

import numpy as np

from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import Json
from adapterctl.errors import InputError

_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


def recognises(config: Json) -> bool:
    return "peft_type" not in config and "lora_parameters" in config


def as_peft(config: Json, tensors: dict[str, Tensor], where: str) -> tuple[Json, dict[str, Tensor]]:
    match config["lora_parameters"], config.get("fine_tune_type", "lora"):
        case {"rank": int(rank), "scale": int(scale) | float(scale)}, ("lora" | "dora") as kind if (
            abs(rank) < 1 << 31
        ):
            pass
        case _:
            raise InputError(f"{where} is from mlx-lm, but not LoRA or DoRA with a rank and scale.")
    converted = {}
    for key, tensor in tensors.items():
        module, _, part = key.rpartition(".")
        if part not in _PARTS or not (tensor.is_numeric and tensor.nbytes):
            converted[key] = tensor
        elif len(tensor.shape) == 3:  # Experts are stacked, and already the right way round.
            for expert, factor in enumerate(tensor.values()):
                name = module.replace("switch_mlp", f"experts.{expert}")
                converted[f"{name}.{_PARTS[part]}"] = Tensor.of(factor)
        else:
            converted[f"{module}.{_PARTS[part]}"] = Tensor.of(np.transpose(tensor.values()))
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": config.get("model"),
        "r": rank,
        "lora_alpha": scale * rank,  # mlx-lm stores the scale itself.
        "use_dora": kind == "dora",
    }, converted
