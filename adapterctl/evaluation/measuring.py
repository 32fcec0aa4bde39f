"""Score a model on a task's items. Slow to import."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from adapterctl.documents import digest_of
from adapterctl.evaluation import patterns
from adapterctl.evaluation.items import Item
from adapterctl.evaluation.scores import Head, Scores, Series, Vector, excerpt
from adapterctl.evaluation.settings import Choice, Generate
from adapterctl.evaluation.suites import Task
from adapterctl.runtime import likelihoods
from adapterctl.runtime.language import LanguageModel
from adapterctl.runtime.likelihoods import Likelihoods, Request

MAX_KL_TOKENS = 200_000  # Each takes 128 bytes of the base's stored scores.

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
        endings = [joint + ending for ending in item.endings]
        requests += model.requests(_prompt(model, task, item), endings, item.row.where)
    totals = likelihoods.score(model.network, requests, progress=model.progress).totals
    sizes = [len(item.endings) for item in task.items]
    starts = np.cumsum([0, *sizes[:-1]])
    right = starts + [item.answer for item in task.items]

    def is_best(scores: Vector) -> Series:  # Of equals the first wins, as with argmax.
        return Series.of(np.lexsort((-scores, np.repeat(starts, sizes)))[starts] == right)

    with np.errstate(invalid="ignore"):  # NaN is for the verdict to refuse.
        logprob = totals[right] - np.logaddexp.reduceat(totals, starts)
    named = {
        "acc": is_best(totals),
        "acc_norm": is_best(totals / [len(end) for item in task.items for end in item.endings]),
        "logprob": Series.of(logprob),
        "loglikelihood": Series.of(totals[right]),
        "prob": Series.of(np.exp(logprob)),
    }
    return replace(blank, series=named, logprobs=totals)


def _read(model: LanguageModel, task: Task, base: Scores | None, blank: Scores) -> Scores:
    groups = [
        model.windows(item.endings[0], item.row.where)
        if item.prompt is None
        else [model.request(_prompt(model, task, item), item.endings[0], item.row.where)]
        for item in task.items
    ]
    requests = [request for group in groups for request in group]
    ends = np.cumsum([len(request.continuation) for request in requests])
    first = requests[: max(int(np.searchsorted(ends, MAX_KL_TOKENS, "right")), 1)]
    text = digest_of([[request.context, request.continuation] for request in first])
    # Another tokenizer splits the text at other places, which leaves nothing to compare.
    head = base.head if base and base.head and base.head.text == text else None
    others = head.tokens if head else 0 if base else _HEAD_SIZE
    parts = [found := likelihoods.score(model.network, first, others, model.progress)]
    if rest := requests[len(first) :]:
        parts.append(likelihoods.score(model.network, rest, progress=model.progress))

    nats = -sums(np.concatenate([part.totals for part in parts]), list(map(len, groups)))
    tokens = [sum(len(request.continuation) for request in group) for group in groups]
    nbytes = [len(item.endings[0].encode()) for item in task.items]
    series = {
        "bits_per_byte": Series.per(nats / np.log(2), nbytes),
        "perplexity": Series.per(nats, tokens, exponential=True),
        "loglikelihood": Series.of(-nats),
    }
    if task.items[0].prompt is not None:
        series["acc"] = Series.of(np.concatenate([part.greedy for part in parts]))
    if head and not rest:
        series["kl"] = Series.per(sums(_divergence(head, found), tokens), tokens)
    summaries = {"kl": float(_divergence(head, found).mean())} if head and rest else {}
    own = None if base else Head(text, found.others, found.of_others)
    return replace(blank, series=series, summaries=summaries, logprobs=-nats, head=own)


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
        patterns.extract(text, rules.extract, rules.ignore, item.row.where) == item.endings[0]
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
