"""What a server should answer for a bundle: PEFT's log-probabilities, on the base as trained."""

from dataclasses import asdict
from pathlib import Path

from adapterctl import cache
from adapterctl.adapters.reading import read_adapter
from adapterctl.api import references
from adapterctl.api.inquiry import Inquiry
from adapterctl.checkpoints.checkpoint import Checkpoint
from adapterctl.exporters.vllm import bundle
from adapterctl.exporters.vllm.bundle import Lock
from adapterctl.merging.bases import as_trained
from adapterctl.merging.contributions import Ingredient
from adapterctl.merging.quantised.route import Quantisation
from adapterctl.parallel import Workers
from adapterctl.serving.probes import Expectations, read_expectations
from adapterctl.version import __version__

_HINT = "Export the bundle with --with-probes, on a machine that can run its base."


def find(inquiry: Inquiry, lock: Lock) -> Expectations:
    """From the bundle, from an earlier run here, or by running the models."""
    if bundle.PROBES in inquiry.receipt.files:
        names = [served.name for served in lock.adapters]
        return read_expectations(inquiry.folder / bundle.PROBES, names)
    # The same weights may be given with another config.
    key = [__version__, inquiry.receipt.files, inquiry.given_base and inquiry.base[0].config]
    if known := cache.get("probes", key):
        return Expectations(**known)
    base = inquiry.base[0]
    found = compute(inquiry.folder, lock, base, inquiry.trust_remote_code, inquiry.workers)
    cache.put("probes", key, asdict(found))
    return found


def compute(
    folder: Path, lock: Lock, base: Checkpoint, trust_remote_code: bool, workers: Workers
) -> Expectations:
    from adapterctl.runtime import loading, twins

    scheme = lock.trained_on
    flags = Quantisation.trained_in(scheme)

    def reference(served: bundle.Served) -> loading.Reference:
        adapter = read_adapter(folder / served.folder, workers)
        trained = as_trained(base, [adapter], flags, trust_remote_code)
        return references.reference_for(trained, [Ingredient(adapter)], trust_remote_code)

    loading.require_memory(first := reference(lock.adapters[0]), _HINT)
    with loading.inference():
        models = twins.Twins(first)
        prompts = models.prompts()
        adapters = {
            served.name: twins.logprobs(models.attached(reference(served)), prompts)
            for served in lock.adapters
        }
        return Expectations(prompts, twins.logprobs(models.base, prompts), adapters)
