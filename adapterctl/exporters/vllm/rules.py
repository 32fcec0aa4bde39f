"""What vLLM serves, and under which names.

vLLM checks only the last part of a tensor's name, and skips in silence any that then finds no
module. So each architecture's modules are listed here, and a test holds the list to vLLM's loader.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from adapterctl.adapters import checks
from adapterctl.adapters.adapter import Adapter
from adapterctl.adapters.binding import Binding, Bound
from adapterctl.adapters.updates import LowRank
from adapterctl.checkpoints.bitsandbytes import Scheme
from adapterctl.checkpoints.layout import Place
from adapterctl.errors import count, some
from adapterctl.exporters import plain
from adapterctl.exporters.tokenizers import Difference
from adapterctl.exporters.vllm.slots import RANKS
from adapterctl.merging.quantised.route import Route

ON_LOADING = Scheme("nf4", 64, double=True)
"""The only form that vLLM quantises a 16-bit base to with bitsandbytes."""

_ATTENTION = r"self_attn\.[qkvo]_proj"
_DENSE = rf"{_ATTENTION}|mlp\.(gate|up|down)_proj"
_EXPERTS = rf"{_ATTENTION}|mlp\.experts"
_ROUTED = rf"{_EXPERTS}|mlp\.gate"
_TEXT = r"model\.layers"
_WITH_TOWER = r"model\.language_model\.layers"  # The tower's own modules are skipped.


@dataclass(frozen=True, slots=True)
class Family:
    modules: str = _DENSE  # Within a block, as transformers names them.
    blocks: str = _TEXT
    ends: bool = False  # Whether it takes LoRA on the embedding and the head.
    # The block of experts, and each one's gate, up and down. None where they stay fused.
    experts: tuple[str, str, str, str] | None = ("mlp", "gate_proj", "up_proj", "down_proj")

    def serves(self, module: str) -> bool:
        if module in ("model.embed_tokens", "lm_head"):
            return self.ends
        return re.fullmatch(rf"{self.blocks}\.\d+\.({self.modules})", module) is not None


FAMILIES = {
    **{
        f"{name}ForCausalLM": Family()
        for name in (
            *("Cohere", "Cohere2", "Ernie4_5", "Exaone4", "Gemma", "Gemma2", "Gemma3", "Granite"),
            *("Ministral3", "Mistral", "Olmo2", "Olmo3", "Qwen2", "SeedOss", "SmolLM3"),
        )
    },
    "LlamaForCausalLM": Family(ends=True),
    "Qwen3ForCausalLM": Family(ends=True),
    "PhiForCausalLM": Family(r"self_attn\.([qkv]_proj|dense)|mlp\.fc[12]"),
    "Phi3ForCausalLM": Family(r"self_attn\.(qkv|o)_proj|mlp\.(gate_up|down)_proj", ends=True),
    "OPTForCausalLM": Family(r"self_attn\.([qkv]|out)_proj|fc[12]", r"model\.decoder\.layers"),
    "MixtralForCausalLM": Family(_ROUTED, experts=("block_sparse_moe", "w1", "w3", "w2")),
    "OlmoeForCausalLM": Family(_ROUTED),
    "Qwen3MoeForCausalLM": Family(_ROUTED),
    "GptOssForCausalLM": Family(_EXPERTS, experts=None),
    **{
        f"{name}ForConditionalGeneration": Family(blocks=_WITH_TOWER)
        for name in ("Gemma3", "Llava", "Mistral3", "Qwen2VL", "Qwen2_5_VL", "Qwen3VL")
    },
    "Qwen3VLMoeForConditionalGeneration": Family(_EXPERTS, _WITH_TOWER, experts=None),
}


def obstacles(adapter: Adapter, binding: Binding | None) -> list[str]:
    if found := plain.method_obstacles(adapter):
        return found
    found = plain.beyond_factors(adapter, binding)
    if (rank := plain.rank_of(adapter, binding)) > RANKS[-1]:
        found.append(f"Its rank is {rank}, and vLLM takes up to {RANKS[-1]}.")
    if adapter.role.task not in (None, "CAUSAL_LM"):
        found.append(
            f"Its task is {adapter.role.task}, and a bundle serves causal language models."
        )
    elif binding and (family := FAMILIES.get(str(binding.layout.architecture))) is None:
        name = binding.layout.architecture or "its base"
        found.append(f"vLLM is not known to apply LoRA to every module of {name}.")
    elif binding and family:
        factors = (bound for bound in binding.bound if isinstance(bound.update, LowRank))
        unserved = (bound for bound in factors if not family.serves(bound.place.module))
        if lost := {b.place.module: None for b in unserved if checks.changes_something(b.entry)}:
            found.append(f"vLLM would skip or reject {count(len(lost), 'module')}: {some(lost)}.")
    return plain.with_way_out(adapter, found)


def base_obstacles(adapter: Adapter, route: Route, tokenizer: Difference) -> list[str]:
    """Why a server can't have the base as the adapter was trained on it."""
    found, scheme = [], route.trained_on
    if route.quantises_base and scheme and replace(scheme, double=True) != ON_LOADING:
        found.append(
            f"It was trained on {scheme}, and vLLM quantises a base only to {ON_LOADING}. Give a "
            "checkpoint in its own form as --base, or choose another form with --trained-on."
        )
    return plain.with_way_out(adapter, found + tokenizer.obstacles)


def as_served(binding: Binding) -> Binding:
    """The same updates, where and as vLLM looks for them. It must have no `obstacles`."""
    family = FAMILIES[str(binding.layout.architecture)]
    served = [bound for bound in binding.bound if family.serves(bound.place.module)]
    blocks = defaultdict(list)
    for bound in (bound for bound in served if bound.place.expert is not None):
        blocks[bound.place.module].append(bound)
    placed = [_ordinary(family, b) for b in served if b.place.expert is None]
    for module, found in blocks.items():
        placed += _every_expert(family, binding, module, found)
    repairs = binding.repairs
    if idle := len(binding.bound) - len(served):
        repairs = [*repairs, f"Left out {count(idle, 'update')} that training left at zero."]
    # What is a bare parameter to transformers is a layer to vLLM.
    parameters = {
        name: found
        for name, found in binding.layout.parameters.items()
        if not (family.experts and (found.experts or name.endswith(".mlp.gate.weight")))
    }
    layout = replace(binding.layout, parameters=parameters)
    return replace(binding, layout=layout, bound=placed, repairs=repairs)


def _ordinary(family: Family, bound: Bound) -> Bound:
    if family.experts and bound.place.module.endswith(".mlp.gate"):
        block = bound.place.module.removesuffix("mlp.gate") + family.experts[0]
        return replace(bound, place=Place(f"{block}.gate.weight"))
    return bound


def _every_expert(
    family: Family, binding: Binding, module: str, found: list[Bound]
) -> Iterator[Bound]:
    """vLLM needs factors for each matrix of each expert in a block, if it has any."""
    known = {(b.place.parameter, b.place.expert, b.place.part): b for b in found}
    for name, parts in ((f"{module}.gate_up_proj", 2), (f"{module}.down_proj", 1)):
        parameter = binding.layout.parameters[name]
        outputs, inputs = parameter.matrix_shape
        zero = LowRank(np.zeros((0, inputs), np.float32), np.zeros((outputs, 0), np.float32), 1)
        if family.experts is None:
            own = [bound for bound in found if bound.place.parameter == name]
            yield from own or [Bound(found[0].entry, Place(name, 0), zero)]
            continue
        block, *leaves = family.experts
        for expert, part in np.ndindex(parameter.experts, parts):
            whole = known.get((name, expert, 0))
            source = whole if whole and whole.place.parts == 1 else known.get((name, expert, part))
            update = source.update if source else zero
            assert isinstance(update, LowRank)
            if len(update.up) == outputs:
                update = replace(update, up=np.split(update.up, parts)[part], keys=None)
            leaf = leaves[part if parts == 2 else 2]
            path = f"{module.removesuffix('mlp.experts')}{block}.experts.{expert}.{leaf}.weight"
            yield Bound(found[0].entry, Place(path), update)
