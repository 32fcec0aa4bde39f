"""Score several outputs against one attached adapter."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.data.examples import Example
from adapterctl.errors import InputError
from adapterctl.runtime import loading
from adapterctl.runtime.attaching import attach
from adapterctl.runtime.hosting import load_tokenizer
from adapterctl.runtime.scoring import Scorer, Scores, manual_tokens

_CALIBRATION_ROWS, _CALIBRATION_LENGTH = 16, 128


class Judge:
    def __init__(
        self, reference: loading.Reference, files: dict[str, bytes], examples: Sequence[Example]
    ) -> None:
        """``files`` are the tokenizer's."""
        self._reference = reference
        with loading.running(reference):
            model, _ = loading.load_base(reference)
            if not model.can_generate() or model.config.is_encoder_decoder:
                raise InputError("--compare-bases needs a causal language model.")
            longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
            tokenizer = load_tokenizer(files, model.config, reference.trust_remote_code)
            self._scorer = Scorer(tokenizer, examples, longest)
            self._calibration = calibration_tokens(tokenizer)[:, :longest]
            self.bare = self._scorer.score(model)
            attach(model, reference.attachments)
            self.attached = self._scorer.score(model)

    def score(self, output: Checkpoint) -> Scores:
        gc.collect()
        with loading.running(self._reference):
            return self._scorer.score(loading.load(output, self._reference)[0])

    def score_with_feedback(
        self, merged: Checkpoint, before: Mapping[str, Tensor]
    ) -> tuple[float | None, Scores]:
        """`kept` and the scores of a float merge, after `feedback.requantise`."""
        reference = self._reference
        assert reference.scheme is not None
        gc.collect()
        with loading.running(reference):
            from adapterctl.runtime.feedback import requantise  # `running` imports bitsandbytes.

            model, dtype = loading.load(merged, reference)[0], loading.torch_dtype(reference.base)
            kept = requantise(model, before, self._calibration, reference.scheme, dtype)
            return kept, self._scorer.score(model)

    def relative(self, scores: Scores) -> tuple[float | None, float]:
        """The task loss, and the KL from the attached adapter."""
        return scores.loss, self.attached.divergence(scores)


def calibration_tokens(tokenizer: Any) -> torch.Tensor:
    """From the end of Python's manual, since KL is measured on its start."""
    wanted = _CALIBRATION_ROWS * _CALIBRATION_LENGTH
    return manual_tokens(tokenizer, slice(-2 * wanted, None))[-wanted:].view(_CALIBRATION_ROWS, -1)
