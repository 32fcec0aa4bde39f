"""Score a model on a task's items. Slow to import."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import log_softmax

from adapterctl.documents import digest_of
from adapterctl.evaluation import items
from adapterctl.evaluation.items import Item
from adapterctl.evaluation.scores import Head, Scores, Series, Vector, excerpt
from adapterctl.evaluation.settings import Choice, Generate
from adapterctl.evaluation.suites import Task
from adapterctl.runtime import likelihoods
from adapterctl.runtime.language import LanguageModel
from adapterctl.runtime.likelihoods import Likelihoods, Request

_HEAD_SIZE = 16
_WITNESSES = 32
_LEAST_REST = 1e-6  # float32 can't tell less than this from nothing, beside a sum near 1.


def measure(model: LanguageModel, task: Task, base: Scores | None) -> Scores:
    """``base`` has the scores of the model's base on this task, for KL. None for a base."""
    blank = Scores(
        origin="run",
        items=[f"row {number}" for number in range(1, len(task.items) + 1)],
        excerpts=[excerpt(item.text) for item in task.items],
    )
    if isinstance(task.settings, Choice):
        return _choose(model, task, blank)
    if isinstance(task.settings, Generate):
        return _generate(model, task, task.settings, blank)
    return _read(model, task, base, blank)


def _prompt(model: LanguageModel, task: Task, item: Item) -> str:
    assert item.prompt is not None
    return model.chat([{"role": "user", "content": item.prompt}]) if task.chat else item.prompt


def _choose(model: LanguageModel, task: Task, blank: Scores) -> Scores:
    joint, requests = "" if task.chat else " ", []
    for item in task.items:
        prompt = _prompt(model, task, item)
        requests += [model.request(prompt, joint + end, item.row.where) for end in item.endings]
    totals = likelihoods.score(model.network, requests, progress=model.progress).totals
    by_item = np.split(totals, np.cumsum([len(item.endings) for item in task.items])[:-1])
    rows = [
        (
            found.argmax() == item.answer,
            (found / [len(ending) for ending in item.endings]).argmax() == item.answer,
            log_softmax(found)[item.answer],
            found[item.answer],
        )
        for item, found in zip(task.items, by_item, strict=True)
    ]
    series = map(Series.of, zip(*rows, strict=True))
    named = dict(zip(("acc", "acc_norm", "logprob", "loglikelihood"), series, strict=True))
    named["prob"] = Series.of(np.exp(named["logprob"].values))
    return replace(blank, series=named, logprobs=totals)


def _read(model: LanguageModel, task: Task, base: Scores | None, blank: Scores) -> Scores:
    groups = [
        model.windows(item.endings[0], item.row.where)
        if item.prompt is None
        else [model.request(_prompt(model, task, item), item.endings[0], item.row.where)]
        for item in task.items
    ]
    requests = [request for group in groups for request in group]
    text = digest_of([[request.context, request.continuation] for request in requests])
    # Another tokenizer splits the text at other places, which leaves nothing to compare.
    head = base.head if base and base.head and base.head.text == text else None
    others = head.tokens if head else 0 if base else _HEAD_SIZE
    found = likelihoods.score(model.network, requests, others, model.progress)

    nats = -sums(found.totals, [len(group) for group in groups])
    tokens = [sum(len(request.continuation) for request in group) for group in groups]
    nbytes = [len(item.endings[0].encode()) for item in task.items]
    series = {
        "bits_per_byte": Series.per(nats / np.log(2), nbytes),
        "perplexity": Series.per(nats, tokens, exponential=True),
        "loglikelihood": Series.of(-nats),
    }
    if task.items[0].prompt is not None:
        series["acc"] = Series.of(found.greedy)
    if head:
        series["kl"] = Series.per(sums(_divergence(head, found), tokens), tokens)
    own = None if base else Head(text, found.others, found.of_others)
    return replace(blank, series=series, logprobs=-nats, head=own)


def sums(values: Vector, sizes: list[int]) -> Vector:
    return np.add.reduceat(values, np.cumsum([0, *sizes[:-1]]))


def _divergence(base: Head, found: Likelihoods) -> Vector:
    """KL from the base, with all tokens outside its head taken as one. That never overstates."""

    def with_rest(logprobs: Vector) -> Vector:
        rest = np.maximum(1 - np.exp(logprobs).sum(1), _LEAST_REST)
        return np.column_stack([logprobs, np.log(rest)])

    p, q = (with_rest(side.astype(np.float64)) for side in (base.logprobs, found.of_others))
    divergence: Vector = np.maximum((np.exp(p) * (p - q)).sum(1), 0)
    return divergence


def _generate(model: LanguageModel, task: Task, rules: Generate, blank: Scores) -> Scores:
    prompts = [
        model.prompt(_prompt(model, task, item), rules.max_tokens, item.row.where)
        for item in task.items
    ]
    written = model.generate(prompts, rules.until, rules.max_tokens)
    right = [
        items.extract(text, rules.extract, rules.ignore) == item.endings[0]
        for item, text in zip(task.items, written, strict=True)
    ]
    return replace(
        blank,
        excerpts=[
            excerpt(f"{i.text} Wrote: {t}") for i, t in zip(task.items, written, strict=True)
        ],
        series={"exact_match": Series.of(right)},
        logprobs=witness(model, prompts),
    )


def witness(model: LanguageModel, prompts: Sequence[list[int]]) -> Vector:
    """Log-probabilities that tell a working adapter from an idle one, as its text often can't."""
    # The last token is repeated so that the position which starts the answer is scored too.
    requests = [Request(tokens[:1], tokens[1:] + tokens[-1:]) for tokens in prompts[:_WITNESSES]]
    return likelihoods.score(model.network, requests).totals
