"""One model's scores on one task, and the bytes that they are stored as."""

import io
import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Origin = Literal["run", "lm-eval", "recorded"]

_EXCERPT_LENGTH = 160


@dataclass(frozen=True, slots=True)
class Series:
    """A metric's value for each item. The metric is their weighted mean, or e to that mean."""

    values: Vector
    weights: Vector  # An item's bytes for bits per byte, say.
    exponential: bool = False

    @classmethod
    def of(cls, values: Any) -> Self:
        return cls(np.asarray(values, np.float64), np.ones(len(values)))

    @classmethod
    def per(cls, totals: Any, units: Any, exponential: bool = False) -> Self:
        """The sum of ``totals`` over the sum of ``units``."""
        weights = np.asarray(units, np.float64)
        return cls(np.asarray(totals, np.float64) / weights, weights, exponential)

    @property
    def score(self) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.average(self.values, weights=self.weights)
            return float(np.exp(mean) if self.exponential else mean)

    @property
    def influence(self) -> Vector:
        """Each item's pull on the score, to first order. Its standard error is their mean's."""
        mean = np.average(self.values, weights=self.weights)
        pulls: Vector = (self.values - mean) * self.weights / self.weights.mean()
        return pulls * self.score if self.exponential else pulls

    @property
    def each(self) -> Vector:
        """Each item's own score."""
        with np.errstate(over="ignore"):
            return np.exp(self.values) if self.exponential else self.values

    def take(self, order: list[int]) -> "Series":
        return Series(self.values[order], self.weights[order], self.exponential)


@dataclass(frozen=True, slots=True)
class Head:
    """A model's likeliest tokens at each scored position, which stand in for it in KL."""

    text: str  # The digest of the tokens that were scored.
    tokens: NDArray[np.int32]  # (positions, k)
    logprobs: NDArray[np.float32]  # (positions, k)


@dataclass(frozen=True, slots=True, kw_only=True)
class Scores:
    origin: Origin
    items: list[str] = field(default_factory=list)  # Unique. Empty where there is only a summary.
    excerpts: list[str] = field(default_factory=list)  # For people, in the items' order.
    series: dict[str, Series] = field(default_factory=dict)
    summaries: dict[str, float] = field(default_factory=dict)  # Metrics with no per-item values.
    protocol: str = ""  # How the items were put. Runs that differ in it are not compared.
    logprobs: Vector = field(default_factory=lambda: np.zeros(0))  # Shows an idle adapter.
    head: Head | None = None

    @property
    def metrics(self) -> dict[str, float]:
        found = {name: series.score for name, series in self.series.items()} | self.summaries
        # A model that puts out NaN still picks a choice, and would get an accuracy for it.
        return dict.fromkeys(found, np.nan) if np.isnan(self.logprobs).any() else found

    def rows(self) -> list[dict[str, Any]]:
        columns = {name: series.each.tolist() for name, series in self.series.items()}
        return [
            {"id": item} | {name: values[number] for name, values in columns.items()}
            for number, item in enumerate(self.items)
        ]

    def to_bytes(self) -> bytes:
        """A NumPy .npz archive, as docs/formats.md describes it."""
        about = {name: getattr(self, name) for name in _PLAIN_FIELDS}
        about["exponential"] = {name: series.exponential for name, series in self.series.items()}
        arrays: dict[str, Any] = {
            "values": [series.values for series in self.series.values()],
            "weights": [series.weights for series in self.series.values()],
            "logprobs": self.logprobs,
        }
        if self.head:
            about["head"] = self.head.text
            arrays |= {"head_tokens": self.head.tokens, "head_logprobs": self.head.logprobs}
        arrays["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        np.savez(archive := io.BytesIO(), **arrays)
        return archive.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = np.load(io.BytesIO(data), allow_pickle=False)
        about = json.loads(arrays["about"].tobytes())
        flags = about["exponential"]
        series = map(Series, arrays["values"], arrays["weights"], flags.values())
        head = about.get("head")
        return cls(
            **{name: about[name] for name in _PLAIN_FIELDS},
            series=dict(zip(flags, series, strict=True)),
            logprobs=arrays["logprobs"],
            head=Head(head, arrays["head_tokens"], arrays["head_logprobs"]) if head else None,
        )


_PLAIN_FIELDS = ("origin", "items", "excerpts", "summaries", "protocol")


def excerpt(text: str) -> str:
    """Its two ends, on one line: a question's start, and its answer."""
    text, half = " ".join(text.split()), _EXCERPT_LENGTH // 2
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[: half - 3]} ... {text[2 - half :]}"
