"""Change which adapters a server has loaded, all or nothing."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from adapterctl.errors import AdapterctlError, InputError
from adapterctl.serving.client import Server


class Changes:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.before = server.models()
        self._touched: list[str] = []  # Noted first: a call that times out may yet take effect.
        self._loading: str | None = None

    def point(self, name: str, path: str) -> None:
        """vLLM's load_inplace would close the gap here, but then reloads at every step."""
        if name in self.before.adapters:
            self.remove(name)
        self._touched.append(name)
        self._loading = name
        self._server.load(name, path)
        self._loading = None

    def remove(self, name: str) -> None:
        self._touched.append(name)
        self._server.unload(name)

    def undo(self) -> list[str]:
        """Returns what could not be put back."""
        if self._loading:  # vLLM does not list it until it is loaded, but an unload waits for that.
            with suppress(InputError):
                self._server.unload(self._loading)
        try:
            now = self._server.models().adapters if self._touched else {}
        except InputError as error:
            return [f"Nothing could be undone. {error.summary}"]
        faults = []
        for name in dict.fromkeys(reversed(self._touched)):
            try:
                self._restore(name, now.get(name), self.before.adapters.get(name))
            except InputError as error:
                faults.append(f"{name} could not be put back. {error.summary}")
        return faults

    def _restore(self, name: str, path: str | None, earlier: str | None) -> None:
        if path != earlier and path is not None:
            self._server.unload(name)
        if path != earlier and earlier is not None:
            self._server.load(name, earlier)


@contextmanager
def changing(server: Server) -> Iterator[Changes]:
    changes = Changes(server)
    try:
        yield changes
    except BaseException as error:  # Ctrl-C too.
        if faults := changes.undo():
            cause = error.lines if isinstance(error, AdapterctlError) else [repr(error)]
            raise InputError(
                f"The deployment failed, and {server.address} is not as it was.", cause + faults
            ) from error
        raise
