"""A Dask cluster, as a standard executor."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from typing import Any

from adapterctl.errors import InputError, install_hint


@contextmanager
def executor(
    address: str, common: object, tidy: Callable[[], None]
) -> Iterator[tuple[Executor, Any]]:
    """Also yields an argument that stands for ``common``, which then travels once to each worker.

    Each worker runs ``tidy`` at the end. Dask's own settings apply, such as those for TLS.
    """
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--scheduler needs Dask.", hint=install_hint("dask")) from error
    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Can't reach the Dask scheduler at {address}: {error}") from error
    with client:
        if not client.nthreads():
            raise InputError(f"The Dask scheduler at {address} has no workers.")
        try:
            # As a task's result, it can be made again when workers die. Scattered data can't.
            shared = client.submit(pickle.loads, pickle.dumps(common), pure=False)
            yield client.get_executor(pure=False), shared
        finally:
            with suppress(OSError):
                client.run(tidy, on_error="ignore")
