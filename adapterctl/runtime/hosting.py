"""Hold one model at a time on a device, and load a base once for itself and its adapter."""

import gc
from collections import Counter
from typing import Any

import peft
import torch
import transformers
from peft.tuners import lora

from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding
from adapterctl.adapters.keys import as_saved
from adapterctl.adapters.peft_layers import load_all, peft_config, to_torch
from adapterctl.documents import digest_of, parse_object, unpacked
from adapterctl.errors import InputError, UsageError, some
from adapterctl.runtime import bottlenecks, loading
from adapterctl.runtime.attaching import attach, twin_of
from adapterctl.runtime.loading import Reference
from adapterctl.runtime.networks import Network

_FOLDED = (lora.Linear,)
_GENERATION = "generation_config.json"


def choose_device(name: str) -> torch.device:
    """``auto`` is the machine's accelerator, such as CUDA or MPS, or else the CPU."""
    present = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return present or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise UsageError(
            f"{name} is not a device.", hint="Use cpu, cuda, cuda:1 or mps."
        ) from error
    if device.type != "cpu" and not (
        present
        and present.type == device.type
        and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise InputError(f"There is no device {name} here.", hint="Use --device auto.")
    return device


def load_tokenizer(files: dict[str, bytes], config: Any, trust_remote_code: bool) -> Any:
    """From the files' content, since a registry version has no folder."""
    with unpacked(files) as folder:
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=trust_remote_code
        )


class Host:
    """Use it within `loading.inference`. Opening a model spoils the one opened before.

    One that ``keeps_base`` runs each adapter beside the base's weights rather than in them. That is
    a little slower, and leaves the base fit for the next.
    """

    def __init__(self, device: str, keeps_base: bool = False) -> None:
        self._device, self._keeps_base = choose_device(device), keeps_base
        self._untouched: dict[object, Any] = {}
        self._has_loaded = False

    def open(self, reference: Reference, files: dict[str, bytes]) -> tuple[Network, Any]:
        """The network and its tokenizer. ``files`` are the tokenizer's, and how it generates."""
        model, wrapper = self._base(reference), None
        if reference.attachments:
            model.cpu()  # Where the adapter's tensors are.
            binding = reference.attachments[0].binding
            if is_twin := self._keeps_base and _has_known_writes(binding):
                model = twin_of(model, binding)
            else:
                self._untouched.clear()
            if binding.bound:
                attach(model, reference.attachments)
                if not is_twin:
                    _fold(model)
            elif binding.adapter.method == "BOTTLENECK":
                bottlenecks.attach(model, binding.adapter)
            else:
                wrapper = _wrap(model, binding.adapter)
        if _GENERATION in files:
            found = parse_object(files[_GENERATION], _GENERATION)
            model.generation_config = transformers.GenerationConfig.from_dict(found)
        network = Network(model, wrapper)
        torch.nn.Module.to(network.runner, self._device)  # Its own `to` may think it still packed.
        return network, load_tokenizer(files, model.config, reference.trust_remote_code)

    def _base(self, reference: Reference) -> Any:
        base, architecture = reference.base, reference.layout.architecture
        sizes = {
            (p.sized_by, p.shape[p.axis])
            for p in reference.layout.parameters.values()
            if p.sized_by
        }
        # A folder may be written again in the course of a fleet.
        content = (digest_of(base.config), *(shard.stamp for shard in base.shards.values()))
        key: tuple[object, ...] = (base.folder, content, reference.scheme, architecture)
        if reference.resized.items() - sizes:  # Its resized tables are filled from the adapter.
            key += tuple(found.binding.adapter.digest for found in reference.attachments)
        if key not in self._untouched:
            self._untouched.clear()
            if self._has_loaded:
                gc.collect()  # A model's modules refer to each other.
            self._has_loaded = True
            loading.require_memory(reference, "Score it elsewhere, and use `eval import`.")
            model, unfilled = loading.load_base(reference)
            decodes = model.can_generate() and not model.config.is_encoder_decoder
            if not decodes or Network(model).looks_ahead():
                raise InputError(f"{base.label} is a {architecture}, not a causal language model.")
            if unfilled:
                raise InputError(f"{base.label} has no weights for {some(sorted(unfilled))}.")
            self._untouched[key] = model
        return self._untouched[key]


def _has_known_writes(binding: Binding) -> bool:
    """Whether we can tell which of the base's tensors attaching it would change."""
    adapter = binding.adapter
    if adapter.method in ("PROMPT_TUNING", "PREFIX_TUNING"):  # It may have saved the embedding too.
        return adapter.tensors.keys() == {"prompt_embeddings"}
    return bool(binding.bound) or adapter.method == "BOTTLENECK"


def _fold(model: Any) -> None:
    """Add plain LoRA updates to their float32 weights, which costs no more than running in float32.

    A weight that is tied to another is left, since the update belongs to only one of them.
    """
    users = Counter(p.data_ptr() for _, p in model.named_parameters(remove_duplicate=False))
    for path, layer in list(model.named_modules()):
        if type(layer) in _FOLDED and not layer.lora_variant:
            inner = layer.base_layer
            if inner is layer.get_base_layer() and users[inner.weight.data_ptr()] == 1:
                inner.weight += layer.get_delta_weight("default")
                model.set_submodule(path, inner)


def _wrap(model: Any, adapter: Adapter) -> Any:
    """Attach an adapter that no change of weights equals, such as a learned prompt or prefix."""
    state = {as_saved(key): to_torch(tensor) for key, tensor in adapter.tensors.items()}
    try:
        config = peft_config(adapter.config, inference_mode=True, task_type="CAUSAL_LM")
        wrapper = peft.get_peft_model(model, config).eval()
        load_all(wrapper, state)
    except Exception as error:  # Each method fails in its own way.
        raise InputError(f"PEFT can't attach {adapter.label}: {error}") from error
    return wrapper
