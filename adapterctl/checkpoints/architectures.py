"""Ask transformers about a checkpoint, by building its model with no weights. Slow to import."""

import copy
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.checkpoints.layout import Kind, Layout, Parameter, Place, Role
from adapterctl.errors import InputError

_AUTO_CLASSES = {  # By PEFT's task_type, in order of preference.
    "CAUSAL_LM": ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    "SEQ_2_SEQ_LM": ("AutoModelForSeq2SeqLM", "AutoModelForSpeechSeq2Seq"),
    "SEQ_CLS": (
        "AutoModelForSequenceClassification",
        "AutoModelForImageClassification",
        "AutoModelForAudioClassification",
    ),
    "TOKEN_CLS": ("AutoModelForTokenClassification",),
    "QUESTION_ANS": ("AutoModelForQuestionAnswering",),
    "FEATURE_EXTRACTION": ("AutoModel",),
}
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
_INDEX = re.compile(r"\.(\d+)\.(?!.*\.\d+\.)")  # The last number in a name.


@contextmanager
def quietly() -> Iterator[None]:
    """Hold back transformers' and PEFT's advice. What matters in it is checked, and raised."""
    log = transformers.utils.logging
    level, bars = log.get_verbosity(), log.is_progress_bar_enabled()
    log.set_verbosity_error()
    log.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.set_verbosity(level)
        if bars:
            log.enable_progress_bar()


def model_class(base: Checkpoint, role: Role, trust_remote_code: bool) -> tuple[Any, Any] | None:
    """The class that the adapter was trained in and its config, or None if there is none."""
    known = str(base.config.get("model_type")) in CONFIG_MAPPING
    if not known and not (trust_remote_code and "auto_map" in base.config):
        return None
    config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=not known)
    if not known:
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        wanted = (*_AUTO_CLASSES.get(role.task or "CAUSAL_LM", ()), "AutoModel")
        name = next((config.auto_map[n] for n in wanted if n in config.auto_map), None)
        return (get_class_from_dynamic_module(name, base.folder), config) if name else None

    def named(name: str | None) -> Any:
        found = getattr(transformers, name or "", None)
        return found if getattr(found, "config_class", None) is type(config) else None

    saved = named(next(iter(config.architectures or ()), None))
    mappings = [
        getattr(transformers, n)._model_mapping for n in _AUTO_CLASSES.get(role.task or "", ())
    ]
    for_task = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    generates = role.task in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and saved and saved.can_generate()
    bare = auto.MODEL_MAPPING.get(type(config), None)
    choices = [named(role.model_class), saved if generates else None, *for_task, saved, bare]
    return next(((choice, config) for choice in choices if isinstance(choice, type)), None)


def describe(base: Checkpoint, role: Role, names: list[str], trust_remote_code: bool) -> Layout:
    try:
        with quietly():
            found = model_class(base, role, trust_remote_code)
            if found is None:
                return _unknown(base)
            model, varied = _build(*found), _varied(*found)
    except Exception as error:  # A wrong config fails anywhere in a model's constructor.
        raise InputError(
            f"transformers can't build a model from the config of {base.label}.", [str(error)]
        ) from error
    state, other, quantised = model.state_dict(), varied.state_dict(), _quantised(model)
    parameters = {
        name: Parameter(
            tuple(t.shape), _kind(model, name), *_sizing(t, other.get(name, t)), name in quantised
        )
        for name, t in state.items()
    }
    places, bare = _places(model, base, names)
    embedding = input_embedding(model)
    return Layout(
        architecture=type(model).__name__,
        parameters=parameters,
        places=places,
        role=role,
        ties=dict(model.all_tied_weights_keys),
        has_head=model.base_model is not model or "For" in type(model).__name__,
        prefix=f"{model.base_model_prefix}." if bare else "",
        embedding=next((f"{n}.weight" for n, m in model.named_modules() if m is embedding), None),
        flag_unties=not varied.all_tied_weights_keys,
    )


def _unknown(base: Checkpoint) -> Layout:
    parameters = {
        name: Parameter(tensor.shape, "unknown" if len(tensor.shape) > 1 else "other")
        for name, tensor in base.tensors.items()
    }
    places = {name: Place(name) for name in parameters}
    return Layout(None, parameters, places, needs_code="auto_map" in base.config)


def input_embedding(model: Any) -> torch.nn.Embedding | None:
    try:
        found = model.get_input_embeddings()
    except NotImplementedError:
        return None
    return found if isinstance(found, torch.nn.Embedding) else None


def _build(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


def _varied(kind: Any, config: Any) -> Any:
    """The model with one more label, two more tokens and no tying, to see what each affects."""
    values = config.to_dict()
    for section in (values, values.get("text_config") or {}):
        if isinstance(section.get("vocab_size"), int):
            section["vocab_size"] += 2
        section["tie_word_embeddings"] = False
    varied = type(config).from_dict(values)
    if not kind.__name__.endswith("QuestionAnswering"):  # Those have a start and an end, always.
        varied.num_labels = config.num_labels + 1
    return _build(kind, varied)


def _quantised(model: Any) -> set[str]:
    """The weights that `replace_with_bnb_linear` would take, by default."""
    skipped = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
    return {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, Conv1D) or type(module) is torch.nn.Linear
        if should_convert_module(name, skipped)
    }


def _sizing(tensor: torch.Tensor, varied: torch.Tensor) -> tuple[Any, int]:
    for axis, (before, after) in enumerate(zip(tensor.shape, varied.shape, strict=False)):
        if counted := {1: "labels", 2: "vocabulary"}.get(after - before):
            return counted, axis
    return None, 0


def _kind(model: Any, name: str) -> Kind:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    parent = model.get_submodule(path.rpartition(".")[0])
    dimensions = getattr(module, leaf).ndim
    if dimensions < 2:
        return "other"
    if any(isinstance(m, torch.nn.MultiheadAttention) for m in (module, parent)):
        return "attention"
    if isinstance(module, torch.nn.Embedding):
        return "embedding"
    if isinstance(module, Conv1D):
        return "transposed"
    if isinstance(module, _CONVOLUTIONS):
        return "convolution" if module.groups == 1 else "grouped"
    if dimensions == 3:
        return "transposed experts" if getattr(module, "is_transposed", False) else "experts"
    return "linear" if dimensions == 2 else "other"


def _places(model: Any, base: Checkpoint, names: list[str]) -> tuple[dict[str, Place], bool]:
    """Follow each name as `convert_and_load_state_dict_in_model` does.

    Also says whether every stored name needed the model's prefix put before it.
    """
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: c for c in converters for pattern in c.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    places = {}
    for name in (*sorted(base.tensors, key=loading.dot_natural_key), *names):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target not in state:
            continue
        if pattern is None:
            places[name] = Place(target)
        else:
            matches = name in base.tensors and base.tensors[name].shape == state[target].shape
            places[name] = _converted(name, target, pattern, by_pattern[pattern], matches)
    bare = all(
        places[name].parameter
        == f"{prefix}.{loading.rename_source_key(name, renamings, converters)[0]}"
        for name in base.tensors
        if name in places
    )
    return places, bare


def _converted(name: str, target: str, pattern: str, converter: Any, same_shape: bool) -> Place:
    sources = converter.source_patterns
    match converter.operations:
        case [loading.MergeModulelist(dim=0), *rest] if number := _INDEX.search(name):
            match rest:
                case [] | [loading.Concatenate(dim=1)]:
                    return Place(target, int(number[1]), sources.index(pattern), len(sources))
        case [loading.Concatenate(dim=0)] if "*" not in pattern:
            return Place(target, None, sources.index(pattern), len(sources))
        case [loading.Transpose(dim0=1, dim1=2) as swap]:
            return Place(target, flipped=not (swap.check_dims and same_shape))
    steps = " and ".join(type(operation).__name__ for operation in converter.operations)
    return Place(target, unsupported=steps)
