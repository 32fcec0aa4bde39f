"""A causal language model, run so that it computes logits only where they are wanted."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from adapterctl.runtime import batching, onednn
from adapterctl.runtime.batching import Batch, Indices

PACKING_FAMILIES = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gpt_oss", "granite"),
    *("llama", "mistral", "mixtral", "olmo2", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
    *("qwen3_moe", "smollm3", "starcoder2"),
)
"""Families whose tokens meet only in attention that follows a given mask and given positions.

That is untrue of recurrent and convolutional layers, and of ALiBi. A test holds each family here
to its plain forward pass.
"""

_NOISE = 1e-3
_LOGITS_AT_A_TIME = 1 << 24  # 64 MB of them.
# A pack's attention is quadratic in its width. These just keep the matrix products busy.
_CPU_WIDTH, _ACCELERATOR_WIDTH = 320, 2048
_LONGEST_PACKED = 8192  # So is its mask, which takes 0.6 GB by here. Without one, memory is linear.


@dataclass(frozen=True, slots=True)
class Network:
    model: Any  # As transformers builds it, with any adapter's layers inside.
    wrapper: Any = None  # PEFT's model, where the adapter needs its forward pass.

    @property
    def runner(self) -> Any:
        return self.wrapper or self.model

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def virtual_tokens(self) -> int:
        settings = self.wrapper and self.wrapper.active_peft_config
        return int(getattr(settings, "num_virtual_tokens", 0))

    @property
    def follows_masks(self) -> bool:
        return self.wrapper is None and self.model.config.model_type in PACKING_FAMILIES

    @property
    def width(self) -> int:
        """About how many tokens to run at a time."""
        return _CPU_WIDTH if self.model.device.type == "cpu" else _ACCELERATOR_WIDTH

    @property
    def rescaled_beyond(self) -> float:
        """LongRoPE changes every token's rotation once a batch is longer than this."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        rescales = rope.get("rope_type") == "longrope"
        limit = rope["original_max_position_embeddings"] if rescales else math.inf
        return float(limit) - self.virtual_tokens

    def batches(self, sequences: Sequence[list[int]]) -> list[Batch]:
        # A pack's mask replaces the sliding window's, so only what fits in the window is packed.
        window = getattr(self.config, "sliding_window", None) or math.inf
        longest_packed = min(window, _LONGEST_PACKED) if self.follows_masks else 0
        groups: dict[tuple[bool, bool], dict[int, list[int]]] = {}
        for number, sequence in enumerate(sequences):
            kind = (len(sequence) <= longest_packed, len(sequence) > self.rescaled_beyond)
            groups.setdefault(kind, {})[number] = sequence
        return [
            batch
            for (packed, _), group in groups.items()
            for batch in (batching.packs if packed else batching.rows)(group, self.width)
        ]

    def logits(self, batch: Batch, wanted: Indices) -> Iterator[torch.Tensor]:
        """The logits at these places in ``batch.tokens.flat``, some rows at a time.

        The model's own forward pass is run, with its head's input swapped for the wanted rows. So
        whatever follows the head, such as scaling or soft-capping, still applies.
        """
        inputs, width = self._inputs(batch), batch.tokens.shape[1]
        places = torch.as_tensor(wanted, device=self.model.device)
        rows, columns = places // width, places % width - width  # Virtual tokens come in front.
        waiting: list[torch.Tensor] = []
        step = max(_LOGITS_AT_A_TIME // self.config.vocab_size, 1)

        def swap(_: Any, arguments: tuple[torch.Tensor]) -> tuple[torch.Tensor] | None:
            if not waiting and arguments[0].ndim == 3:
                waiting.extend(arguments[0][rows, columns].split(step))
            return (waiting[0][None],) if waiting else None

        head = self._plain_head()
        hooks = [] if head is None else [head.register_forward_pre_hook(swap)]
        try:
            logits = self._forward(**inputs)
            yield logits[0] if waiting else logits[rows, columns]
            while len(waiting) > 1:
                del waiting[0], logits
                # One token is the least that takes the model as far as its head.
                logits = self._forward(input_ids=inputs["input_ids"][:1, :1])
                yield logits[0]
        finally:
            for hook in hooks:
                hook.remove()

    def looks_ahead(self) -> bool:
        """Whether a position sees later tokens, and so what it is to predict, as encoders do."""
        if self.follows_masks:
            return False
        tokens = torch.tensor([[5, 6, 7, 8], [5, 6, 9, 10]], device=self.model.device)
        first, second = self._forward(input_ids=tokens)[:, -4:-2].log_softmax(-1)
        return not torch.allclose(first, second, atol=_NOISE)

    def _forward(self, **inputs: torch.Tensor) -> Any:
        with onednn.products(self.model.device):
            return self.runner(**inputs, use_cache=False).logits

    def _plain_head(self) -> Any:
        """The output layer, unless an adapter makes it depend on where a token stands."""
        head = self.model.get_output_embeddings()
        return head if self.wrapper is None or type(head) is torch.nn.Linear else None

    def _inputs(self, batch: Batch) -> dict[str, torch.Tensor]:
        tokens = torch.as_tensor(batch.tokens)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if batch.branches:
            mask = torch.where(torch.as_tensor(batch.visible), 0.0, torch.finfo(torch.float32).min)
            inputs["attention_mask"] = mask[None, None]
            inputs["position_ids"] = torch.as_tensor(batch.positions)[None]
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}
