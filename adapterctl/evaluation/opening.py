"""Check that a subject can be run, and say how. Slow to import."""

from dataclasses import replace

from adapterctl.adapters import checks, methods, peft_layers, settings
from adapterctl.adapters.vocabularies import vocabularies
from adapterctl.errors import InputError
from adapterctl.evaluation.subjects import Subject
from adapterctl.merging.bases import as_trained
from adapterctl.merging.contributions import Ingredient, check
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.runtime.attaching import Attachment
from adapterctl.runtime.loading import Reference


def reference_to(subject: Subject, trust_remote_code: bool) -> Reference:
    """Raises InputError for whatever shows, before any weight is loaded, that it can't be run."""
    if not vocabularies(subject.files):
        raise InputError(f"{subject.label} has no tokenizer to read the suite's text with.")
    scheme = subject.trained_on
    flags = Quantisation.trained_in(scheme)
    ingredients = [_as_runnable(subject.ingredient)] if subject.ingredient else []
    adapters = [ingredient.adapter for ingredient in ingredients]
    base = as_trained(subject.checkpoint, adapters, flags, trust_remote_code)
    attachments = []
    for ingredient in ingredients:
        binding, problems = check(base, ingredient)
        if problems:
            raise InputError(f"Can't attach {subject.label} to {base.stored.label}.", problems)
        attachments.append(Attachment(binding, ingredient.weight, ingredient.initial))
    return Reference(base.stored, scheme, base.layout, attachments, trust_remote_code)


def _as_runnable(ingredient: Ingredient) -> Ingredient:
    """What stops a merge does not stop a run, and an idle adapter is the verdict's to refuse."""
    adapter = ingredient.adapter
    if adapter.method == "BOTTLENECK":
        return replace(ingredient, adapter=replace(adapter, obstacles=[]))  # `nn` runs it.
    own = adapter.method in methods.OWN and settings.changes_only_weights(adapter.config)
    obstacles = adapter.obstacles if own else peft_layers.unknown_fields(adapter.config)
    problems = [problem for problem in adapter.problems if problem != checks.IDLE]
    # With no updates to bind, PEFT gets it whole. LoRA's own bias may have no weight to go in.
    entries = [] if adapter.config.get("lora_bias") else adapter.entries
    adapter = replace(adapter, entries=entries, obstacles=obstacles, problems=problems)
    return replace(ingredient, adapter=adapter)
