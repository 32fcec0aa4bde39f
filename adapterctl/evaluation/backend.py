"""Answer lm-eval's requests with our own runtime. Slow to import.

Its Hugging Face back end would hold every position's logits, tie the weights again, and cut a long
prompt short with only a warning.
"""

from collections import defaultdict
from typing import Any

from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from adapterctl.documents import Json
from adapterctl.errors import InputError, some
from adapterctl.evaluation.measuring import sums, witness
from adapterctl.evaluation.scores import Vector
from adapterctl.runtime import likelihoods
from adapterctl.runtime.language import LanguageModel

_GREEDY_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}


class Backend(LM):  # type: ignore[misc]
    tokenizer_name = ""  # It names lm-eval's cache of requests, which is not used.

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self._model = model
        self.witnessed: list[Vector] = []

    def apply_chat_template(self, history: list[Json], add_generation_prompt: bool = True) -> str:
        return self._model.chat(history, add_generation_prompt)

    def loglikelihood(self, instances: list[Any]) -> list[tuple[float, bool]]:
        model = self._model
        requests = [model.request(i.args[0], i.args[1], _where(i)) for i in instances]
        found = likelihoods.score(model.network, requests, progress=model.progress)
        return list(zip(found.totals.tolist(), found.greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, instances: list[Any]) -> list[float]:
        model = self._model
        groups = [model.windows(instance.args[0], _where(instance)) for instance in instances]
        requests = [request for group in groups for request in group]
        found = likelihoods.score(model.network, requests, progress=model.progress)
        return list(sums(found.totals, list(map(len, groups))).tolist())

    def generate_until(self, instances: list[Any]) -> list[str]:
        groups: dict[tuple[tuple[str, ...], int], dict[int, list[int]]] = defaultdict(dict)
        for number, instance in enumerate(instances):
            text, asked = instance.args[0], normalize_gen_kwargs(instance.args[1])
            strange = ["sampling"] * asked["do_sample"] + sorted(asked.keys() - _GREEDY_SETTINGS)
            if strange:
                raise InputError(
                    f"{instance.task_name} asks for {some(strange)}. The gate decodes greedily.",
                    hint="Run it with lm-eval itself, and use `adapterctl eval import`.",
                )
            until, most_new = tuple(filter(None, asked["until"])), asked["max_gen_toks"]
            groups[until, most_new][number] = self._model.prompt(text, most_new, _where(instance))
        texts: dict[int, str] = {}
        for (until, most_new), group in groups.items():
            prompts = list(group.values())
            texts.update(zip(group, self._model.generate(prompts, until, most_new), strict=True))
            self.witnessed.append(witness(self._model, prompts))
        return [texts[number] for number in range(len(instances))]


def _where(instance: Any) -> str:
    return f"Document {instance.doc_id} of {instance.task_name}"
