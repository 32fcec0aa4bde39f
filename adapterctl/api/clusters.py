"""A Dask cluster, as a standard executor."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, suppress

from adapterctl.errors import InputError, install_hint


@contextmanager
def executor(address: str, tidy: Callable[[], None]) -> Iterator[Executor]:
    """Each worker runs ``tidy`` at the end. Dask's own settings apply, such as those for TLS."""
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
            yield client.get_executor(pure=False)
        finally:
            with suppress(OSError):
                client.run(tidy, on_error="ignore")
