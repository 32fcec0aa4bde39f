"""Score several outputs against one attached adapter."""

import gc
from collections.abc import Sequence

import transformers

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.data.rows import Example
from adapterctl.errors import InputError
from adapterctl.runtime import loading
from adapterctl.runtime.attaching import attach
from adapterctl.runtime.scoring import Scorer, Scores


class Judge:
    def __init__(self, reference: loading.Reference, examples: Sequence[Example]) -> None:
        self._reference = reference
        with loading.running(reference):
            model, _ = loading.load_base(reference)
            if not model.can_generate() or model.config.is_encoder_decoder:
                raise InputError("--compare-bases needs a causal language model.")
            longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
            self._scorer = Scorer(self._tokenizer(), examples, longest)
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

    def relative(self, scores: Scores) -> tuple[float | None, float]:
        """The task loss, and the KL from the attached adapter."""
        return scores.loss, self.attached.divergence(scores)
