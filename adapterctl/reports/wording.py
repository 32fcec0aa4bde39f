"""What every report of a verdict says. ``quote`` marks text that came from a user."""

from collections import Counter
from collections.abc import Callable, Iterator

from adapterctl.errors import count
from adapterctl.evaluation.fleet import EXIT_CODES, Fleet
from adapterctl.evaluation.verdicts import TaskVerdict, Verdict

Quote = Callable[[str], str]
Table = list[list[str]]

IDLE = (
    "It does nothing: within numerical noise, it gives the same log-probabilities as its base. "
    "Check that it was saved after training, with its trained weights."
)

_OUTCOMES = {
    "pass": "{} passed the suite {}.",
    "refuse": "{} is refused by the suite {}.",
    "inconclusive": "{} is neither passed nor refused by the suite {}.",
}
_ENDINGS = {
    "refuse": "refused",
    "error": "not run",
    "inconclusive": "inconclusive",
    "pass": "passed",
}
_REMEDY = (
    "To forget less, mix general data into the training set as replay, or lower the learning rate."
)


def printable(text: str) -> str:
    """With control characters spelled out: XML can't hold them, and they can reorder a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def headline(verdict: Verdict, quote: Quote = str) -> str:
    return _OUTCOMES[verdict.verdict].format(quote(verdict.candidate), quote(verdict.suite))


def comparisons(verdict: Verdict) -> Iterator[tuple[str, list[TaskVerdict]]]:
    """Each baseline, with the tasks as they stand against it."""
    yield verdict.base, verdict.tasks
    if verdict.against is not None:
        yield verdict.against, verdict.against_tasks


def number(value: float, sign: str = "") -> str:
    return format(value, f"{sign}.4f" if abs(value) < 100 else f"{sign}.4g")


def task_table(tasks: list[TaskVerdict], quote: Quote = str) -> Table:
    head = ["task", "metric", "items", "baseline", "candidate", "change", "95% bounds"]
    rows = [[*head, "needs", "verdict", "reported"]]
    for task in tasks:
        figures = [number(task.baseline), number(task.candidate), number(task.difference, "+")]
        size = f"{task.items:,}" if task.items else "-"
        judged = [_bounds(task), _need(task), task.verdict or "-", _reported(task)]
        rows.append([quote(task.name), quote(task.metric), size, *figures, *judged])
    return rows


def _bounds(task: TaskVerdict) -> str:
    if task.evidence == "summary":
        return "summary only"
    return " to ".join(number(end, "+") for end in task.interval) if task.interval else "-"


def _need(task: TaskVerdict) -> str:
    if task.threshold is None:
        return "-"
    return f"{'>=' if task.higher_is_better else '<='} {task.threshold:+g}"


def _reported(task: TaskVerdict) -> str:
    found = [] if task.origin == "run" else [task.origin]
    accuracy = task.others.get("acc")
    if accuracy and (accuracy.baseline or accuracy.candidate):  # No model writes a whole passage.
        found.append(f"acc {accuracy.baseline:.3f} to {accuracy.candidate:.3f}")
    return ", ".join(found + ([] if task.kl is None else [f"KL {task.kl:.3f}"]))


def worst_table(task: TaskVerdict, quote: Quote = str) -> Table:
    rows = [
        [quote(w.item), number(w.baseline), number(w.candidate), quote(w.text)] for w in task.worst
    ]
    return [["item", "baseline", "candidate", "text"], *rows]


def reason(task: TaskVerdict, baseline: str, quote: Quote = str) -> str:
    """Why a task did not pass."""
    start = f"{quote(task.name)}: against {quote(baseline)}, {quote(task.metric)}"
    if not task.is_finite:
        return f"{start} is not a finite number. The model's outputs overflow."
    found = f"{start} changed by {number(task.difference, '+')}, and needs {_need(task)}."
    if task.verdict == "refuse":
        return found
    assert task.items is not None
    if task.items_needed is None:
        return f"{found} It is too near that for more items to settle it."
    step = 10 ** max(len(str(task.items_needed)) - 2, 0)  # It is an estimate: two digits will do.
    needed = count(-(-task.items_needed // step) * step, "item")
    return f"{found} About {needed} would settle it; it has {task.items:,}."


def reasons(verdict: Verdict, quote: Quote = str) -> list[str]:
    """Why the verdict is what it is. A refusal needs no word on the tasks that are still open."""
    return [IDLE] * verdict.idle + [
        reason(task, baseline, quote)
        for baseline, tasks in comparisons(verdict)
        for task in tasks
        if task.verdict == verdict.verdict != "pass" and not verdict.idle
    ]


def advice(verdict: Verdict) -> str:
    if verdict.verdict == "inconclusive":
        return "Add items, decide on a continuous metric, or widen the margin."
    refused = [t for t in (*verdict.tasks, *verdict.against_tasks) if t.verdict == "refuse"]
    if verdict.idle or not refused:
        return ""
    if all(task.demands_gain for task in refused):
        return "It has not learned enough. Check that the task's prompts are those of training."
    return _REMEDY


def explanation(verdict: Verdict) -> tuple[str, list[str], str]:
    """An error's summary, problems and hint."""
    return headline(verdict), reasons(verdict), advice(verdict)


def warnings(verdict: Verdict, quote: Quote = str) -> list[str]:
    names = ", ".join(map(quote, verdict.drifted))
    drift = f"Early warning: by KL, its predictions have moved far from the base's on {names}."
    first = f"Nothing holds {quote(verdict.vacant or '')} yet, so the base is the only baseline."
    return [drift] * bool(names) + [first] * bool(verdict.vacant)


def tally(fleet: Fleet, quote: Quote = str) -> str:
    found = Counter(adapter.verdict for adapter in fleet.adapters)
    parts = ", ".join(f"{found[end]:,} {_ENDINGS[end]}" for end in EXIT_CODES if found[end])
    return f"{count(len(fleet.adapters), 'adapter')} under the suite {quote(fleet.suite)}: {parts}."


def fleet_table(fleet: Fleet, quote: Quote = str) -> Table:
    rows = [["adapter", "verdict", "why"]]
    for adapter in fleet.adapters:
        more = f" And {len(adapter.reasons) - 1:,} more." * (len(adapter.reasons) > 1)
        why = quote("".join(adapter.reasons[:1])) + more
        rows.append([quote(adapter.reference), adapter.verdict, why])
    return rows
