"""Score several outputs against one attached adapter."""

import gc
from collections.abc import Mapping, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.data.rows import Example
from adapterctl.errors import InputError
from adapterctl.runtime import loading
from adapterctl.runtime.attaching import attach
from adapterctl.runtime.scoring import Scorer, Scores

_CALIBRATION_ROWS, _CALIBRATION_LENGTH = 16, 128


class Judge:
    def __init__(self, reference: loading.Reference, examples: Sequence[Example]) -> None:
        self._reference = reference
        with loading.running(reference):
            model, _ = loading.load_base(reference)
            if not model.can_generate() or model.config.is_encoder_decoder:
                raise InputError("--compare-bases needs a causal language model.")
            longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
            tokenizer = self._tokenizer()
            self._scorer = Scorer(tokenizer, examples, longest)
            self._calibration = calibration_tokens(tokenizer)[:, :longest]
            self.bare = self._scorer.score(model)
            attach(model, reference.attachments)
            self.attached = self._scorer.score(model)

    def _tokenizer(self) -> object:
        """The adapter's own, where it was saved with one."""
        adapter = self._reference.attachments[0].binding.adapter
        own = adapter.paths and "tokenizer_config.json" in adapter.files
        folder = adapter.paths[0] if own else self._reference.base.folder
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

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
    text = " ".join(" ".join(topics.values()).split()[-2 * wanted :])
    return torch.tensor(tokenizer(text)["input_ids"][-wanted:]).view(_CALIBRATION_ROWS, -1)
