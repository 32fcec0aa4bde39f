"""Read lm-eval's results and samples as scores."""

import contextlib
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.data.rows import parse_rows
from adapterctl.documents import Json, digest_of, read_object
from adapterctl.errors import InputError, count, some
from adapterctl.evaluation.scores import Origin, Scores, Series, excerpt

Samples = Mapping[str, Sequence[Json]]
"""By task: a row for each document and filter."""

# These locate a task or name the model. The documents are compared by their own hashes.
_INCIDENTAL = ("task", "task_alias", "tag", "dataset_path", "dataset_kwargs", "metadata")
_ADAPTER_ARGUMENTS = ("peft", "delta", "lora_local_path")
_MALFORMED = (LookupError, TypeError, AttributeError, ValueError, ArithmeticError, RecursionError)
_TIMED = re.compile(r"_\d{4}-\d\d-\d\dT[\d.-]+$")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")  # In the text that stands for a function.
_AGGREGATIONS: dict[str, Callable[[Any], Series]] = {
    "perplexity": lambda found: Series.per(-found, np.ones(len(found)), exponential=True),
    "word_perplexity": lambda found: Series.per(-found[:, 0], found[:, 1], exponential=True),
    "byte_perplexity": lambda found: Series.per(-found[:, 0], found[:, 1], exponential=True),
    "bits_per_byte": lambda found: Series.per(-found[:, 0] / math.log(2), found[:, 1]),
}


@dataclass(frozen=True, slots=True)
class ImportedRun:
    scores: dict[str, Scores]  # For each task and group.
    model: str | None  # As its arguments named them.
    adapter: str | None

    def is_of(self, checkpoint: Checkpoint) -> bool:
        names = (checkpoint.label, checkpoint.repository and checkpoint.repository.name)
        with contextlib.suppress(OSError, ValueError):  # It need not be a path on this machine.
            if self.model and checkpoint.folder.samefile(self.model):
                return True
        return self.model is not None and self.model in names


def read_run(path: Path) -> ImportedRun:
    """Read what lm-eval wrote at its ``--output_path``."""
    if path.is_dir():
        found = sorted(path.rglob("results_*.json"))
        if len(found) != 1:
            raise InputError(
                f"{path} holds {count(len(found), 'results file')} of lm-eval's.",
                map(str, found),
                "Name the one to import.",
            )
        path = found[0]
    results, time = read_object(path), path.stem.rpartition("_")[2]
    try:
        files = {t: path.parent / f"samples_{t}_{time}.jsonl" for t in results["configs"]}
        _refuse_parted(path, files)
        samples = {
            task: [row.fields for row in parse_rows(file.read_bytes(), file)]
            for task, file in files.items()
            if file.is_file()
        }
        scores = {
            name: to_scores(results, samples, name, _leaves(results, name), "lm-eval")
            for name in results["results"]
            if _reported(results, name)
        }
        if not scores or not all(found.metrics for found in scores.values()):
            raise InputError(f"{path} holds no scores.")
        arguments = results["config"].get("model_args") or {}
        if isinstance(arguments, str):
            arguments = dict(entry.partition("=")[::2] for entry in arguments.split(","))
        adapter = next(filter(None, map(arguments.get, _ADAPTER_ARGUMENTS)), None)
        model = arguments.get("pretrained")
        return ImportedRun(scores, model if isinstance(model, str) else None, adapter)
    except _MALFORMED as error:
        raise InputError(
            f"{path} and its samples are not as lm-eval 0.4 writes them.",
            [str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"],
        ) from error


def _refuse_parted(results: Path, samples: dict[str, Path]) -> None:
    """Renamed results would lose their samples, and be held to a threshold with no bounds."""
    if _TIMED.search(results.stem) or any(file.is_file() for file in samples.values()):
        return
    if beside := sorted(file.name for file in results.parent.glob("samples_*.jsonl")):
        raise InputError(
            f"Can't tell whether the samples in {some(beside)} belong with {results}.",
            hint="Give it back the name that lm-eval did, which ends with the samples' time.",
        )


def _leaves(results: Json, name: str) -> list[str]:
    """The tasks in a group, at any depth, once each; or the task itself."""
    groups, names, seen = results.get("group_subtasks", {}), [name], {name}
    for found in names:  # It grows as groups are opened.
        names += (inner := sorted(set(groups.get(found) or ()) - seen))
        seen.update(inner)
    return [found for found in names if not groups.get(found)]


def _reported(results: Json, name: str) -> dict[str, float]:
    """Its scores, which lm-eval names "metric,filter"."""
    return {
        key: float(value)
        for key, value in results["results"].get(name, {}).items()
        if "," in key and "_stderr," not in key and isinstance(value, int | float)
    }


def settings_digest(config: Json) -> str:
    kept = {name: value for name, value in config.items() if name not in _INCIDENTAL}
    return digest_of(_ADDRESS.sub("", json.dumps(kept, sort_keys=True, default=str)))


def to_scores(
    results: Json, samples: Samples, name: str, leaves: list[str], origin: Origin
) -> Scores:
    """The scores of a task, or of a group with its tasks' items pooled."""
    documents = _documents(results, samples, leaves) if samples.keys() >= set(leaves) else {}
    columns = defaultdict(list)
    for row in (row for rows in documents.values() for row in rows):
        for metric in row["metrics"]:
            columns[f"{metric},{row['filter']}"].append(row[metric])
    reported = _reported(results, name)
    series = {
        key: found
        for key, values in columns.items()
        if len(values) == len(documents) and (found := _series(key, values))
        # A metric that its items' values do not add up to, such as a median, stays a summary.
        if key not in reported or math.isclose(found.score, reported[key], rel_tol=1e-6)
    }
    sizes = {task: results["n-samples"][task]["effective"] for task in leaves}
    protocol = [
        sorted([settings_digest(results["configs"][t]), size] for t, size in sizes.items()),
        bool(results.get("chat_template")),
        results.get("system_instruction"),
    ]
    return Scores(
        origin=origin,
        items=list(documents),
        excerpts=[excerpt(_prompt(rows[0])) for rows in documents.values()],
        series={_metric(key): found for key, found in series.items()},
        summaries={_metric(key): value for key, value in reported.items() if key not in series},
        protocol=digest_of(protocol),
        logprobs=np.array(
            [p for t in sorted(leaves) if documents for p in _logprobs(results, samples, t)]
        ),
    )


def _metric(key: str) -> str:
    return key.removesuffix(",none").lower()


def _documents(results: Json, samples: Samples, leaves: list[str]) -> dict[str, list[Json]]:
    documents = defaultdict(list)
    for task in sorted(leaves):
        wanted = results["n-samples"][task]["effective"]
        if (found := len({row["doc_id"] for row in samples[task]})) != wanted:
            raise ValueError(
                f"lm-eval scored {count(wanted, 'item')} of {task}; its samples hold {found:,}. "
                "Copy the samples file again, whole."
            )
        for row in samples[task]:
            content = digest_of([row["doc_hash"], row["target_hash"]])[:8]
            documents[f"{task} {row['doc_id']} ({content})"].append(row)
    return documents


def _series(key: str, values: list[Any]) -> Series | None:
    metric = key.partition(",")[0]
    if metric in _AGGREGATIONS:
        return _AGGREGATIONS[metric](np.array(values, np.float64))
    # For F1, BLEU and the like, an item's value is its label and its prediction.
    return Series.of(values) if all(isinstance(v, Real | np.bool_) for v in values) else None


def _prompt(row: Json) -> str:
    arguments = row["arguments"]  # Saving turns these lists into objects.
    return str(arguments["gen_args_0"]["arg_0"] if isinstance(arguments, dict) else arguments[0][0])


def _logprobs(results: Json, samples: Samples, task: str) -> Iterator[float]:
    kind = results["configs"][task]["output_type"]
    if kind == "generate_until":
        return
    for row in sorted(samples[task], key=lambda row: row["doc_id"]):
        for response, *_ in row["resps"]:
            yield float(response if kind == "loglikelihood_rolling" else response[0])
