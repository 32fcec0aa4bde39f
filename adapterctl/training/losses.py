"""The loss on a step's rows, and the drift from the base."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from adapterctl import nn
from adapterctl.nn.bottleneck import decoder_blocks
from adapterctl.runtime.batching import Batch, Indices
from adapterctl.runtime.networks import Network
from adapterctl.training.tokens import Sample


@dataclass(frozen=True)
class Learner(Network):
    """A network that takes gradients. Like the gate's, it packs rows with no padding.

    What rows begin with in common, such as a system prompt, is run once for all of them.
    """

    learned_tokens: int = 0

    @property
    def virtual_tokens(self) -> int:
        return self.learned_tokens

    def logprobs(self, batch: Batch, wanted: Indices) -> Tensor:
        return self._logits(batch, wanted).log_softmax(-1)

    def _logits(self, batch: Batch, wanted: Indices) -> Tensor:
        """(len(wanted), vocabulary), in float32. The head runs on those places alone."""
        inputs, width = self._inputs(batch), batch.tokens.shape[1]
        if batch.branches:
            inputs["attention_mask"] = inputs["attention_mask"].to(self.model.dtype)
        places = torch.as_tensor(wanted, device=self.model.device)
        rows, columns = places // width, places % width - width  # Virtual tokens come in front.
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, given: given[0][rows, columns][None]):
            # Not `_forward`, whose fast products have no gradient.
            logits: Tensor = self.runner(**inputs, use_cache=False).logits
        return logits.squeeze(0).float()

    @torch.no_grad()
    def base_logprobs(self, batch: Batch, wanted: Indices) -> Tensor:
        with nn.adapters_disabled(self.model):
            return Learner(self.model).logprobs(batch, wanted)

    def losses(self, samples: Sequence[Sample], with_kl: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """For each forward pass: the cross-entropy and the KL, summed over its scored tokens."""
        for batch in self.batches([sample.tokens[:-1].tolist() for sample in samples]):
            held = [(path, samples[n]) for n, path in batch.places.items()]
            places = np.concatenate([path[sample.scored[1:]] for path, sample in held])
            targets = np.concatenate([sample.tokens[sample.scored] for _, sample in held])
            wanted, rows = np.unique(places, return_inverse=True)  # Rows may share a place.
            if with_kl:
                logprobs = self.logprobs(batch, wanted)
                kl = divergence(self.base_logprobs(batch, wanted), logprobs)[rows].sum()
                yield -logprobs[rows, targets].sum(), kl
            else:
                loss = CrossEntropy.apply(self._logits(batch, wanted), rows, targets)  # type: ignore[no-untyped-call]
                yield loss, loss.new_zeros(())


class CrossEntropy(torch.autograd.Function):
    """Of ``targets`` at ``rows`` of the logits, summed. The logits are overwritten.

    They are a step's largest array, and autograd's own way would make three more like them.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Indices, targets: Indices) -> Tensor:
        ctx.places = tuple(torch.as_tensor(n, device=logits.device) for n in (rows, targets))
        ctx.odds = logits.detach()
        chosen = ctx.odds.sub_(logits.amax(-1, keepdim=True))[ctx.places]
        ctx.totals = ctx.odds.exp_().sum(-1)
        loss: Tensor = (ctx.totals.log()[ctx.places[0]] - chosen).sum()
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        """For each target: the probabilities at its row, less 1 at the target."""
        scales = gradient * ctx.places[0].bincount(minlength=len(ctx.totals)) / ctx.totals
        found = vars(ctx).pop("odds").mul_(scales[:, None])
        return found.index_put_(ctx.places, -gradient, accumulate=True), None, None


def divergence(base: Tensor, adapted: Tensor) -> Tensor:
    """KL from the base at each place, given log-probabilities."""
    return (base.exp() * (base - adapted)).sum(-1)


class Drift:
    """Measures KL from the base on fixed text, in nats per token."""

    def __init__(self, learner: Learner, text: Tensor) -> None:
        self._learner, self._places = learner, np.arange(text.shape[1])
        rows = [Batch(row[None].numpy(), {}) for row in text]
        self._rows = [(row, learner.base_logprobs(row, self._places).cpu()) for row in rows]

    @torch.no_grad()
    def __call__(self) -> float:
        each = [
            divergence(base, self._learner.logprobs(row, self._places).cpu()).mean()
            for row, base in self._rows
        ]
        return max(float(torch.stack(each).mean()), 0.0)


def recompute_activations(model: Any) -> None:
    """Keep only each block's input. transformers' own switch needs the base in training mode."""
    for block in decoder_blocks(model).values():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
