"""The form that every reader produces and every consumer takes."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from adapterctl.adapters.provenance import Training
from adapterctl.adapters.updates import Entry
from adapterctl.checkpoints.layout import Role
from adapterctl.checkpoints.tensors import Tensor
from adapterctl.documents import Json


@dataclass(frozen=True, slots=True, eq=False)
class Adapter:
    label: str  # How the user named it.
    digest: str
    fingerprint: str  # Of its tensors alone.
    method: str  # PEFT's peft_type, or BOTTLENECK.
    config: Json  # In PEFT's terms.
    tensors: dict[str, Tensor]  # By repaired key.
    entries: list[Entry]
    files: dict[str, bytes] = field(default_factory=dict)  # Tokenizer, template and processor.
    model_config: Json = field(default_factory=dict)  # A config.json beside it, for its labels.
    training: Training | None = None  # What is known of its base's quantisation.
    paths: list[Path] = field(default_factory=list)  # Everything that it was read from.
    version: str | None = None  # As NAME:NUMBER, when it came from the registry.
    repairs: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Why it is broken.
    obstacles: list[str] = field(default_factory=list)  # Why, though sound, it can't be merged.

    @property
    def role(self) -> Role:
        mapping = self.config.get("auto_mapping") or {}
        return Role(self.config.get("task_type"), mapping.get("base_model_class"))

    @property
    def base(self) -> str | None:
        """The base that it records, as a folder or a Hub reference."""
        name: str | None = self.config.get("base_model_name_or_path")
        revision = self.config.get("revision")
        return f"{name}@{revision}" if name and revision and not os.path.lexists(name) else name

    @property
    def plain_prompts(self) -> bool:
        """Whether it is known to have been trained with no chat template."""
        return self.training is not None and self.training.plain_prompts

    @property
    def initialisation(self) -> str:
        return str(self.config.get("init_lora_weights", True)).lower()
