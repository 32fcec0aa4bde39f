"""Load a base to train on: frozen, in the type that it will run in, and in 4 bits for QLoRA."""

from typing import Any

import torch
import transformers

from adapterctl.checkpoints.architectures import model_class
from adapterctl.checkpoints.bitsandbytes import CONFIG_KEY
from adapterctl.checkpoints.layout import Role
from adapterctl.errors import InputError, some
from adapterctl.nn import linears
from adapterctl.runtime import loading
from adapterctl.runtime.loading import Reference
from adapterctl.runtime.networks import Network
from adapterctl.training.products import use_onednn
from adapterctl.training.settings import DType


def default_dtype(device: torch.device) -> DType:
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bfloat16" if fast else "float32"


def load(reference: Reference, dtype: torch.dtype, device: torch.device) -> Any:
    base, scheme = reference.base, reference.scheme
    found = model_class(base, Role("CAUSAL_LM"), reference.trust_remote_code)
    if found is None:
        raise InputError(
            f"transformers does not know the architecture of {base.label}.",
            hint="Its own code runs with --trust-remote-code." * ("auto_map" in base.config),
        )
    if device.type == "cpu" and dtype == torch.float32 and not scheme:
        loading.require_memory(reference, "Try --dtype bfloat16, or --method qlora.")
    options: dict[str, Any] = {"dtype": dtype}
    if scheme:
        # Quantised from the stored values, so that `merge` and the gate get the same weights again.
        options["dtype"] = loading.torch_dtype(base)
        if CONFIG_KEY not in base.config:
            options[CONFIG_KEY] = transformers.BitsAndBytesConfig(**scheme.as_config(base.dtype))
    kind, config = found
    model, report = kind.from_pretrained(
        base.folder, config=config, device_map={"": device}, output_loading_info=True, **options
    )
    if missing := report["missing_keys"]:
        raise InputError(f"{base.label} has no weights for {some(sorted(missing))}.")
    linears.forbid_repacking(model)
    if scheme:
        _compute_in(model, dtype)
    # It stays in eval mode: with its own dropout, it would not be the base that KL is taken from.
    if Network(model.eval().requires_grad_(False)).looks_ahead():
        raise InputError(f"{base.label} is not a causal language model.")
    use_onednn(model)
    return model


def _compute_in(model: Any, dtype: torch.dtype) -> None:
    for module in model.modules():
        if linears.is_4bit(module):
            module.compute_dtype, module.compute_type_is_set = dtype, True
    for parameter in model.parameters():
        if not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(dtype)
