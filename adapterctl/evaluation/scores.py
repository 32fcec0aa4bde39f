"""One model's scores on one task, and the bytes that they are stored as."""

import io
import json
import zipfile
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from adapterctl.errors import InputError

Vector = NDArray[np.float64]
Origin = Literal["run", "lm-eval", "recorded"]

_EXCERPT_LENGTH = 160


class DamagedScoresError(InputError):
    """Stored bytes are not those that `Scores.to_bytes` wrote."""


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
        """The archive's checksums show damage, and what it holds must then fit together."""
        try:
            scores = cls._from_arrays(_arrays(data))
            scores._check()
        except Exception as error:  # zipfile and NumPy have a dozen kinds between them.
            raise DamagedScoresError(f"The stored scores are damaged: {error}.") from error
        return scores

    def _check(self) -> None:
        texts = [self.origin, self.protocol, *self.items, *self.excerpts, *self.summaries]
        each = [
            vector for found in self.series.values() for vector in (found.values, found.weights)
        ]
        if not (
            all(isinstance(text, str) for text in texts)
            and all(isinstance(value, float) for value in self.summaries.values())
            and len(set(self.items)) == len(self.items) == len(self.excerpts)
            and all(vector.shape == (len(self.items),) for vector in each)
            and all(found.weights.sum() for found in self.series.values())
            and self.logprobs.ndim == 1
            and (self.head is None or self.head.tokens.shape == self.head.logprobs.shape)
        ):
            raise ValueError("their parts do not fit together")

    @classmethod
    def _from_arrays(cls, arrays: dict[str, Any]) -> Self:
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


def _arrays(data: bytes) -> dict[str, Any]:
    """As `np.load`, which would allocate whatever an array's header asked for."""
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > len(data):
            raise ValueError("they claim more bytes than they have")
        for name in archive.namelist():
            np.lib.format.read_magic(file := io.BytesIO(archive.read(name)))
            shape, by_column, kind = np.lib.format.read_array_header_1_0(file)
            flat = np.frombuffer(file.getbuffer()[file.tell() :], kind)
            arrays[name.removesuffix(".npy")] = flat.reshape(shape, order="F" if by_column else "C")
    return arrays


def excerpt(text: str) -> str:
    """Its two ends, on one line: a question's start, and its answer."""
    text, half = " ".join(text.split()), _EXCERPT_LENGTH // 2
    return text if len(text) <= _EXCERPT_LENGTH else f"{text[: half - 3]} ... {text[2 - half :]}"
