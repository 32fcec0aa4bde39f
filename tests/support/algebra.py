"""What an adapter's folder does, as float64 arithmetic and PEFT see it."""

import math
import warnings

import peft
import torch
from peft.utils.other import get_pattern_key

from tests.support.files import read_json, tensors_of
from tests.support.zoo import distance

PREFIX = "base_model.model."


def updates_of(folder):
    """Each layer's ``scale * B A`` in float64, by its weight's name."""
    config, tensors, found = read_json(folder / "adapter_config.json"), tensors_of(folder), {}
    alphas = config.get("alpha_pattern") or {}
    for key, down in tensors.items():
        module, is_factor, rest = key.removeprefix(PREFIX).partition(".lora_")
        if is_factor and rest in ("A.weight", "embedding_A"):
            up = tensors[f"{PREFIX}{module}.lora_{rest.replace('A', 'B')}"]
            alpha = alphas.get(get_pattern_key(list(alphas), module), config["lora_alpha"])
            scale = alpha / (math.sqrt(len(down)) if config.get("use_rslora") else len(down))
            found[f"{module}.weight"] = scale * up.double().flatten(1) @ down.double().flatten(1)
    return found


def least_error(update, rank):
    """Eckart and Young's bound, in the Frobenius norm."""
    return float(torch.linalg.svdvals(update.double())[rank:].norm())


def attach(model, folder):
    """With PEFT alone, which must find a place for every tensor, and a tensor for every place."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        attached = peft.PeftModel.from_pretrained(model, folder)
    strays = attached.load_adapter(folder, "default").unexpected_keys
    assert not strays, strays
    return attached.eval()


def assert_computes(base, folder, wanted, model=None, tolerance=1e-3):
    """To within ``tolerance`` of the adapter's effect, not of the logits."""
    model = model or base.load()
    effect = distance(base.logits(model), wanted)
    assert effect > 1e-3
    assert distance(base.logits(attach(model, folder)), wanted) < tolerance * effect
