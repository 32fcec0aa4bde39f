"""Run many adapters on one loaded base, each attached to a twin that shares its weights."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from adapterctl.adapters.folders import VOCABULARIES
from adapterctl.runtime import loading
from adapterctl.runtime.attaching import attach, twin_of
from adapterctl.runtime.loading import Reference
from adapterctl.runtime.probes import Probes

_FLOAT32_NOISE = 2e-5  # Relative to the signal.
_EFFECT_SLACK = 1e-3
_PROMPT_TOKENS = 60
_PROMPTS = (
    "The council met on Tuesday to discuss the flooded underpass, and agreed that pumps alone "
    "would not do. An engineer proposed raising the road by half a metre, which would close it "
    "for the whole summer and send the buses round by the old brewery.",
    "User: I was charged twice for my March subscription and can't log in to check. Can you fix "
    'this today?\nAssistant: Sorry about that. I have opened a ticket: {"team": "billing", '
    '"priority": "high", "refund": 12.99}',
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    "
    "return ordered[middle]\n\nSELECT name, COUNT(*) FROM orders WHERE total > 100 GROUP BY name;",
    "Question: A train covers 180 km in 2.5 hours. What is its speed?\nAnswer: 72 km/h.\n"
    "Le train arrive à midi. Der Zug kommt um zwölf Uhr an. El paciente toma 20 mg al día.",
)


@dataclass(frozen=True, slots=True)
class Likeness:
    strength: float  # The share of the original's effect that the copy shows.
    distance: float  # These two are shares of that effect, where they are worst.
    floor: float
    modules: int


class Twins:
    """Use it within `loading.running`. Every reference must be to the same base."""

    def __init__(self, reference: Reference) -> None:
        self._checkpoint = reference.base
        self.base: Any = loading.load_base(reference)[0]

    def attached(self, reference: Reference) -> Any:
        [attachment] = reference.attachments
        attach(twin := twin_of(self.base, attachment.binding), [attachment])
        return twin

    def compare(self, original: Reference, copy: Reference) -> Likeness:
        """Whether two adapters do the same, to the model's outputs and in each module."""
        bindings = [found.attachments[0].binding for found in (original, copy)]
        probes = Probes(self.base, self._checkpoint, bindings)
        models = (self.base, self.attached(original), self.attached(copy))
        responses = [probes.run(model) for model in models]
        figures = []
        for parts in ([r.whole for r in responses], [list(r.modules.values()) for r in responses]):
            before, wanted, found = (torch.cat(part).double() for part in parts)
            size = float((effect := wanted - before).norm()) or float("inf")
            floor = _EFFECT_SLACK + _FLOAT32_NOISE * float(wanted.norm()) / size
            distance = float((found - wanted).norm()) / size
            figures.append((distance, floor, float((found - before) @ effect) / size**2))
        distance, floor, _ = max(figures, key=lambda found: found[0] / found[1])
        return Likeness(figures[-1][2], distance, floor, len(responses[0].modules))

    def prompts(self) -> list[list[int]]:
        """Tokens of varied text, or random ones for a base with no tokenizer."""
        rows = self.base.config.get_text_config().vocab_size
        if set(self._checkpoint.others).isdisjoint(VOCABULARIES):
            shape, generator = (len(_PROMPTS), _PROMPT_TOKENS), torch.Generator().manual_seed(0)
            return torch.randint(rows, shape, generator=generator).tolist()
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            self._checkpoint.folder, trust_remote_code=False
        )
        return [tokenizer(text)["input_ids"][:_PROMPT_TOKENS] for text in _PROMPTS]


def logprobs(model: Any, prompts: list[list[int]]) -> list[float]:
    """Of each token but the first, for one prompt after another."""
    found = []
    for tokens in (torch.tensor([prompt]) for prompt in prompts):
        scores = model(input_ids=tokens, use_cache=False).logits[0, :-1].log_softmax(-1)
        found += scores.gather(1, tokens[0, 1:, None]).ravel().tolist()
    return found
