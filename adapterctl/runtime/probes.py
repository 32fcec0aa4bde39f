"""Fixed inputs for a model, and for each of its adapted modules, and what it makes of them."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from adapterctl.adapters.binding import Binding
from adapterctl.adapters.folders import VOCABULARIES
from adapterctl.adapters.peft_layers import STANDARD_LAYERS, probe_input
from adapterctl.adapters.updates import Rows
from adapterctl.checkpoints.architectures import input_embedding
from adapterctl.checkpoints.checkpoint import Checkpoint

_TEXTS = (
    "The harbour froze early that winter, so the ferry stayed in port and the mail went by road, "
    "which took three days longer than anyone had planned for.",
    "Question: A crate holds 24 jars and 7 are broken. How many are whole?\nAnswer: 17.\n"
    "def whole(jars, broken):\n    return jars - broken\n",
    "Hello, my order arrived late and the box was damaged. Could you send another, or refund me? "
    "Merci d'avance, und vielen Dank.",
)
_RANDOM_TOKENS = 32
_MOST_TRAINED_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Response:
    whole: list[torch.Tensor]  # Log-probabilities; or logits and hidden states, side by side.
    modules: dict[str, torch.Tensor]


class Probes:
    def __init__(self, model: Any, base: Checkpoint, bindings: Sequence[Binding]) -> None:
        generator = torch.Generator().manual_seed(0)
        bound = [bound for binding in bindings for bound in binding.bound]
        trained = trained_tokens(bindings)
        self._inputs = _model_inputs(model, base, trained, generator)
        self._calls: dict[str, tuple[Any, Any]] = {}
        hooks = []
        for path in sorted({b.place.module for b in bound} - {""}):
            module = model.get_submodule(path)
            if isinstance(module, STANDARD_LAYERS) and not _has_own_inputs(module):
                probe = probe_input(module, generator)
                if isinstance(module, torch.nn.Embedding):
                    extra = [i for i in trained if i < module.num_embeddings]
                    probe = torch.cat([probe, torch.tensor([extra], dtype=probe.dtype)], dim=1)
                self._calls[path] = ((probe,), {})
            else:  # Experts, norms and the like get the inputs that the base really gave them.
                hooks.append(
                    module.register_forward_pre_hook(self._recorder(path), with_kwargs=True)
                )
        if hooks:
            model(**self._inputs[0])
        for hook in hooks:
            hook.remove()

    def _recorder(self, path: str) -> Any:
        def record(_: Any, args: Any, kwargs: Any) -> None:
            self._calls.setdefault(path, (args, kwargs))

        return record

    def run(self, model: Any) -> Response:
        outputs = [_signals(model, inputs) for inputs in self._inputs]
        whole = [
            torch.cat([part.flatten() for part in parts]) for parts in zip(*outputs, strict=True)
        ]
        modules = {}
        for path, (args, kwargs) in self._calls.items():
            output = model.get_submodule(path)(*args, **kwargs)
            modules[path] = (output[0] if isinstance(output, tuple) else output).flatten().clone()
        return Response(whole, modules)


def trained_tokens(bindings: Sequence[Binding]) -> list[int]:
    updates = (bound.update for binding in bindings for bound in binding.bound)
    return [index for update in updates if isinstance(update, Rows) for index in update.indices]


def _has_own_inputs(module: Any) -> bool:
    """Whether a layer's subclass takes other arguments, as positional embeddings do."""
    return len(inspect.signature(module.forward).parameters) > 1


def _signals(model: Any, inputs: dict[str, Any]) -> list[torch.Tensor]:
    generates = model.can_generate()
    output = model(**inputs, **({} if generates else {"output_hidden_states": True}))
    if generates:
        return [output.logits.log_softmax(-1).nan_to_num(neginf=0)]
    # A classifier's few logits say little alone, so its last hidden state counts too.
    last = list(output.get("hidden_states") or ())[-1:]
    return [v for v in (*output.values(), *last) if torch.is_tensor(v) and v.is_floating_point()]


def _model_inputs(
    model: Any, base: Checkpoint, trained: list[int], generator: torch.Generator
) -> list[dict[str, Any]]:
    config, main = model.config, model.main_input_name
    accepts = inspect.signature(model.forward).parameters
    other: dict[str, Any] = {"use_cache": False} if "use_cache" in accepts else {}
    if main == "pixel_values" or ("pixel_values" in accepts and not model.can_generate()):
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", 224)
        shape = (
            getattr(vision, "num_channels", 3),
            *([side] * 2 if isinstance(side, int) else side),
        )
        other["pixel_values"] = torch.randn(1, *shape, generator=generator)
    if main == "input_features":
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
        other[main] = torch.randn(1, *shape, generator=generator)
    if main == "input_values":
        other[main] = torch.randn(1, 16_000, generator=generator)
    fields = [name for name in ("input_ids", "decoder_input_ids") if name in accepts]
    fields = fields if config.is_encoder_decoder else [n for n in fields if n == "input_ids"]
    if not fields:
        return [other]
    rows = token_rows(model, base, trained, generator)
    return [other | dict.fromkeys(fields, torch.tensor([row])) for row in rows]


def token_rows(
    model: Any, base: Checkpoint, trained: list[int], generator: torch.Generator
) -> list[list[int]]:
    text = model.config.get_text_config()
    embedding = input_embedding(model)
    count = embedding.num_embeddings if embedding else text.vocab_size
    if set(base.others) & set(VOCABULARIES):
        tokenizer = transformers.AutoTokenizer.from_pretrained(base.folder, trust_remote_code=False)
        rows = [[token % count for token in tokenizer(text)["input_ids"]] for text in _TEXTS]
    else:
        rows = torch.randint(count, (len(_TEXTS), _RANDOM_TOKENS), generator=generator).tolist()
        if isinstance(end := getattr(text, "eos_token_id", None), int) and end < count:
            rows = [[*(token for token in row if token != end), end] for row in rows]
    # The last row is a new one when the vocabulary grew.
    rows[0][1:1] = [*trained[:_MOST_TRAINED_TOKENS], count - 1]
    limits = [getattr(text, n, None) for n in ("max_position_embeddings", "max_target_positions")]
    longest = min(
        (limit - 2 for limit in limits if isinstance(limit, int) and limit > 2), default=None
    )
    return [row[:longest] for row in rows]
