"""Adapter layers in plain PyTorch: LoRA, mixed LoRA batches, bottlenecks, prompts and prefixes."""

from adapterctl.nn.bottleneck import AdaptedSublayer, BottleneckAdapter, apply_bottlenecks
from adapterctl.nn.lora import LoRALinear
from adapterctl.nn.mixed import NO_ADAPTER, MultiLoRALinear
from adapterctl.nn.models import (
    adapters_disabled,
    apply_lora,
    count_parameters,
    lora_state_dict,
    mark_only_lora_trainable,
)
from adapterctl.nn.prompts import PrefixKV, PromptTuning, attention_with_prefix
from adapterctl.nn.saving import load_lora, save_lora

__all__ = [
    "NO_ADAPTER",
    "AdaptedSublayer",
    "BottleneckAdapter",
    "LoRALinear",
    "MultiLoRALinear",
    "PrefixKV",
    "PromptTuning",
    "adapters_disabled",
    "apply_bottlenecks",
    "apply_lora",
    "attention_with_prefix",
    "count_parameters",
    "load_lora",
    "lora_state_dict",
    "mark_only_lora_trainable",
    "save_lora",
]
