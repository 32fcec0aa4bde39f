"""probes.json: what a server should answer for a bundle. See docs/formats.md."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from adapterctl.documents import render
from adapterctl.errors import InputError
from adapterctl.outputs.receipts import read_record

FORMAT = 1
MAX_PROMPTS = 64  # Each is a request under every name.

_TOKEN_IDS = range(1 << 31)


@dataclass(frozen=True, slots=True)
class Expectations:
    """The log-probability of each probe token but the first of each prompt."""

    prompts: list[list[int]]
    base: list[float]
    adapters: dict[str, list[float]]  # By versioned name.
    format: int = FORMAT

    def render(self) -> bytes:
        return render(asdict(self))


def is_logprob(value: float) -> bool:
    """vLLM gives -9999 for an impossible token, and rounding may lift a certain one above 0."""
    return -1e6 < value < 1


def read_expectations(path: Path, names: Collection[str]) -> Expectations:
    """``names`` are the bundle's versioned ones."""
    found = read_record(path, Expectations, FORMAT)
    prompts, rows = found.prompts, (found.base, *found.adapters.values())
    tokens = sum(len(prompt) - 1 for prompt in prompts)
    if not 0 < len(prompts) <= MAX_PROMPTS:
        fault = f"it has {len(prompts):,} prompts, and may have from 1 to {MAX_PROMPTS}"
    elif not all(len(ids) > 1 and all(n in _TOKEN_IDS for n in ids) for ids in prompts):
        fault = "a prompt is not two or more token ids"
    elif found.adapters.keys() != set(names):
        fault = "its adapters are not the bundle's"
    elif not all(len(row) == tokens and all(map(is_logprob, row)) for row in rows):
        fault = "it lacks a log-probability for some token"
    else:
        return found
    raise InputError(f"{path} is damaged: {fault}.", hint="Export the bundle again.")
