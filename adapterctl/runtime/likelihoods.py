"""The log-probabilities of continuations."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from adapterctl.parallel import Progress
from adapterctl.runtime.networks import Network

_ROWS_IN_CACHE = 32


@dataclass(frozen=True, slots=True)
class Request:
    context: list[int]  # At least one token.
    continuation: list[int]


@dataclass(frozen=True, slots=True)
class Likelihoods:
    totals: NDArray[np.float64]  # (requests,), in nats.
    greedy: NDArray[np.bool_]  # (requests,): whether each of its tokens was the likeliest.
    # For each token of each continuation in turn, other tokens that could stand there.
    others: NDArray[np.int32]  # (tokens, k)
    of_others: NDArray[np.float32]  # (tokens, k)


def score(
    network: Network,
    requests: Sequence[Request],
    others: int | NDArray[np.int32] = 0,
    progress: Progress | None = None,
) -> Likelihoods:
    """``others`` is how many of the likeliest tokens to report too, or which tokens."""
    starts = np.cumsum([0, *(len(request.continuation) for request in requests)])
    targets = np.concatenate([request.continuation for request in requests])
    likeliest = others if isinstance(others, int) else 0
    asked = np.zeros((len(targets), others), np.int32) if isinstance(others, int) else others
    tokens = np.column_stack([targets, asked])  # (tokens, 1 + k)
    logprobs, greedy = np.zeros(tokens.shape, np.float32), np.zeros(len(targets), np.bool_)

    batches = network.batches([(r.context + r.continuation)[:-1] for r in requests])
    for done, batch in enumerate(batches, 1):
        slots = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in batch.places])
        places = [path[len(requests[n].context) - 1 :] for n, path in batch.places.items()]
        # A prompt's last token predicts the first token of each of its choices.
        wanted, rows = np.unique(np.concatenate(places), return_inverse=True)
        first = 0
        for logits in (b for c in network.logits(batch, wanted) for b in c.split(_ROWS_IN_CACHE)):
            here = (first <= rows) & (rows < first + len(logits))
            at, row = slots[here], torch.as_tensor(rows[here] - first, device=logits.device)
            first += len(logits)
            logits = logits.log_softmax(-1)
            if likeliest:
                tokens[at, 1:] = logits.topk(likeliest).indices[row].cpu().numpy()
            found = logits[row[:, None], torch.as_tensor(tokens[at], device=logits.device)]
            logprobs[at] = found.cpu().numpy()
            greedy[at] = (found[:, 0] >= logits.amax(-1)[row]).cpu().numpy()
        if progress:
            progress(done, len(batches))
    return Likelihoods(
        np.add.reduceat(logprobs[:, 0].astype(np.float64), starts[:-1]),
        np.logical_and.reduceat(greedy, starts[:-1]),
        tokens[:, 1:].astype(np.int32),
        logprobs[:, 1:],
    )
