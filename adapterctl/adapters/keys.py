"""Repair the tensor names that training frameworks leave in a saved adapter."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from adapterctl.checkpoints.bitsandbytes import ROW_SCALES, SCALES
from adapterctl.errors import some

PEFT_PREFIX = "base_model.model."

_WRAPPERS = {
    "torch.compile": re.compile(r"(?<![^.])_orig_mod\."),
    "FSDP": re.compile(r"(?<![^.])(_fsdp_wrapped_module|_fpw_module)\."),
    "activation checkpointing": re.compile(r"(?<![^.])_checkpoint_wrapped_module\."),
    # "module" is an ordinary name further in, so only a leading one is taken for DDP's.
    "DDP": re.compile(r"^(module\.)+|(?<=^base_model\.model\.)(module\.)+"),
}
_NAMED = re.compile(
    r"(?P<before>.*\.(?:lora_(?:embedding_)?[ABE]|lora_magnitude_vector|ia3_l"
    r"|trainable_tokens_delta))\.(?!(?:weight|bias)$)(?P<name>[^.]+)(?P<after>\.weight|\.bias)?"
)
_SAVED_COPY = re.compile(
    r"(?P<before>.*)\.modules_to_save(\.(?P<name>(?!lora_|base_layer)[^.]+))?(?P<after>\..+)"
)
_DEFAULT = re.compile(r"(?P<before>.*)\.(?P<name>default)(?P<after>\.weight|\.bias)?")
_TRAINING_STATE = re.compile(
    r"\.(original_module|ranknum|lora_velora_\w+|lora_monteclora_\w+)(\.|$)"
)


@dataclass(frozen=True, slots=True)
class Repaired:
    keys: dict[str, str]  # As saved, to repaired. Mere copies are left out.
    repairs: list[str]
    problems: list[str]


def is_leftover(key: str) -> bool:
    """Whether it is a frozen copy or a training statistic, which no forward pass uses."""
    return _TRAINING_STATE.search(key) is not None


def prefixes(key: str) -> list[str]:
    """The modules that a tensor lies in, innermost first."""
    return [key[: dot.start()] for dot in re.finditer(r"\.", key)][::-1]


def repair(saved: Collection[str]) -> Repaired:
    keys = {}
    wrappers: Counter[str] = Counter()
    names: Counter[str] = Counter()
    for original in saved:
        key = original
        for wrapper, pattern in _WRAPPERS.items() if "module." in key or "_orig" in key else ():
            key, removed = pattern.subn("", key)
            wrappers[wrapper] += bool(removed)
        if _is_second_copy(original, saved) or _is_frozen_and_packed(original, saved):
            continue
        if found := _SAVED_COPY.fullmatch(key):
            key = found["before"] + found["after"]
            names.update(filter(None, [found["name"]]))
        if found := _NAMED.fullmatch(key) or _DEFAULT.fullmatch(key):
            key = found["before"] + (found["after"] or "")
            names[found["name"]] += 1
        key = re.sub(r"(?<=lora_magnitude_vector)\.weight$", "", key)
        while key.startswith(PEFT_PREFIX):  # Twice over, when a model was wrapped twice.
            key = key.removeprefix(PEFT_PREFIX)
        keys[original] = key
    repairs = [
        f"Removed {what}'s wrapper from {n} tensor names." for what, n in wrappers.items() if n
    ]
    repairs += [
        f"Removed the adapter name {name!r} from {n} tensor names." for name, n in names.items()
    ]
    problems = []
    if len(names) > 1:
        problems.append(
            f"It holds several adapters ({some(names)}). Save each with PEFT's save_pretrained."
        )
    elif twice := [key for key, n in Counter(keys.values()).items() if n > 1]:
        problems.append(f"It holds two tensors for {some(twice)}.")
    return Repaired(keys, repairs, problems)


def _is_second_copy(key: str, saved: Collection[str]) -> bool:
    """PEFT saves some of a saved module's tensors twice, and loads only the plain name."""
    before, found, after = key.partition(".modules_to_save.")
    plain = (f"{before}.{after}", f"{before}.{after.partition('.')[2]}")
    return bool(found) and any(name in saved for name in plain)


def _is_frozen_and_packed(key: str, saved: Collection[str]) -> bool:
    """For LoRA on a quantised head, PEFT saves the head too. Nothing can train packed weights."""
    module, found, part = key.partition(".base_layer.")
    scales = (f"{module}.base_layer.{name}" for name in (SCALES, ROW_SCALES))
    return bool(found) and part != "bias" and any(name in saved for name in scales)


def as_saved(key: str) -> str:
    """A repaired key as PEFT saves it. Prompts and shared tensors lie outside the wrapped model."""
    return key if key.startswith("base_model.") or "." not in key else PEFT_PREFIX + key
