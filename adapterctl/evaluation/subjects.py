"""The models that get scored, and the digests that their scores are kept under."""

from dataclasses import astuple, dataclass, replace
from functools import cached_property
from pathlib import Path

from blake3 import blake3

from adapterctl.adapters import checks, folders
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.initialisations import RECOMPUTED
from adapterctl.adapters.vocabularies import vocabularies
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.configs import saved_class
from adapterctl.checkpoints.layout import Role
from adapterctl.documents import Json, digest_of, read_document
from adapterctl.merging.companions import output_files
from adapterctl.merging.contributions import Ingredient

_DESCRIPTIVE = ("_name_or_path", "transformers_version", "use_cache")
_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@dataclass(frozen=True)
class Subject:
    """A base, an adapter on a base, or a merged folder."""

    label: str
    checkpoint: Checkpoint
    fingerprint: str  # The checkpoint's.
    trained_on: Scheme | None  # The quantisation that the checkpoint is run in.
    ingredient: Ingredient | None = None
    base: "Subject | None" = None  # What it was made from. None for a base.
    sources: tuple[str, ...] = ()  # The digests of the adapters in a merged folder.
    plain_prompts: bool = False  # It was trained with no chat template.

    def with_adapter(self, ingredient: Ingredient) -> "Subject":
        label, plain = ingredient.adapter.label, ingredient.adapter.plain_prompts
        return replace(self, label=label, ingredient=ingredient, base=self, plain_prompts=plain)

    @property
    def digest(self) -> str:
        """What a verdict is about: the adapter's digest, or else the weights' fingerprint."""
        return self.ingredient.adapter.digest if self.ingredient else self.fingerprint

    @property
    def is_untrained(self) -> bool:
        return self.ingredient is not None and checks.IDLE in self.ingredient.adapter.problems

    @property
    def has_chosen_start(self) -> bool:
        """Whether an initial adapter was given in place of the one that a merge would recompute.

        Any other start makes another model, so a verdict on it is none on the adapter's digest.
        """
        given = self.ingredient
        return bool(given and given.initial and given.adapter.initialisation in RECOMPUTED)

    @cached_property
    def files(self) -> dict[str, bytes]:
        return text_files(self.checkpoint, [self.ingredient.adapter] if self.ingredient else [])

    @cached_property
    def key(self) -> str:
        """The digest of everything about it that a score depends on."""
        config = self.checkpoint.config
        initial = self.ingredient and self.ingredient.initial
        return digest_of(
            [
                self.digest,
                initial.digest if initial else None,
                self.fingerprint,
                astuple(self.trained_on) if self.trained_on else None,
                sorted(entry for entry in config.items() if entry[0] not in _DESCRIPTIVE),
                {name: blake3(data).hexdigest() for name, data in self.files.items()},
            ]
        )


def text_files(base: Checkpoint, adapters: list[Adapter]) -> dict[str, bytes]:
    """The tokenizer, chat template and own code that a merge of these would have."""
    files = output_files(base, adapters, {})[0]
    words = vocabularies(files)
    return {
        name: read_document(file) if isinstance(file, Path) else file
        for name, file in sorted(files.items())
        if folders.is_companion(name) or name in words or ("/" not in name and name.endswith(".py"))
    }


def is_causal(config: Json, role: Role) -> bool:
    """Whether a base with this config, in an adapter's role, predicts the next token of text."""
    if role.task not in (None, "CAUSAL_LM") or config.get("is_encoder_decoder"):
        return False
    name = role.model_class or saved_class(config) or ""
    # Models with their own code name their classes as they like.
    return name.endswith(_CAUSAL_CLASSES) or bool(role.task and not name.endswith("ForMaskedLM"))
