"""The few calls that we make of a vLLM server."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from adapterctl.documents import Json
from adapterctl.errors import InputError, UsageError

if TYPE_CHECKING:
    import httpx2

KEY_VARIABLE = "VLLM_API_KEY"  # The one that the server itself reads.

_CONNECT_SECONDS, _ANSWER_SECONDS = 10, 600  # A busy server queues our probes like any request.
_LONGEST_QUOTE = 300
_NO_RUNTIME_API = "Start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."


class NotFoundError(InputError):
    """The server has no such model, or no such route."""


@dataclass(frozen=True, slots=True)
class Models:
    base: str
    adapters: dict[str, str]  # Each name's path, as the server sees it.


class Server:
    def __init__(self, address: str, client: "httpx2.Client", key: str) -> None:
        self.address, self._client, self._key = address, client, key

    def models(self) -> Models:
        answer = self._call("models")
        with self._reading("a list of models"):
            cards = answer.json()["data"]
            base = next(str(card["id"]) for card in cards if not card.get("parent"))
            return Models(base, {c["id"]: str(c["root"]) for c in cards if c.get("parent")})

    def logprobs(self, model: str, prompts: list[list[int]]) -> list[float]:
        """Of each token but the first. One at a time: several at once can stop a CPU engine."""
        found = []
        for prompt in prompts:
            request = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
            answer = self._call("completions", request | {"echo": True, "logprobs": 0})
            with self._reading("the prompt's log-probabilities"):
                values = answer.json()["choices"][0]["logprobs"]["token_logprobs"]
                found += [float(values[at]) for at in range(1, len(prompt))]
        return found

    def load(self, name: str, path: str) -> None:
        self._call("load_lora_adapter", {"lora_name": name, "lora_path": path})

    def unload(self, name: str) -> None:
        self._call("unload_lora_adapter", {"lora_name": name})

    def _call(self, route: str, body: Json | None = None) -> Any:
        import httpx2

        where = f"{self.address}/v1/{route}"
        try:
            answer = self._client.request("POST" if body else "GET", where, json=body)
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            reason = self._quote(str(error) or type(error).__name__)
            raise InputError(f"Can't reach {where}: {reason}.") from None
        if answer.is_success:
            return answer
        status, hint = answer.status_code, ""
        if status in (401, 403):
            hint = f"{'Check the' if self._key else 'Put its'} API key in {KEY_VARIABLE}."
        elif 300 <= status < 400:
            hint = "A redirect is never followed. Give the server's own address."
        elif status == 404 and route.endswith("_adapter"):
            hint = _NO_RUNTIME_API
            if "error" in answer.text:  # From the route itself.
                hint = "If the server sees the bundle at another path, pass --server-path."
        kind = NotFoundError if status == 404 else InputError
        raise kind(f"{where} answered {status}: {self._quote(answer.text)}", hint=hint)

    def _quote(self, text: str) -> str:
        """A server or a proxy may repeat the key that it was sent."""
        return " ".join((text.replace(self._key, "***") if self._key else text).split())[
            :_LONGEST_QUOTE
        ]

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration):
            raise InputError(f"{self.address} did not answer with {what}, as vLLM does.") from None


@contextmanager
def connect(url: str) -> Iterator[Server]:
    """Sends nothing yet. No error here repeats the address, since it may hold a password."""
    import httpx2

    try:
        parts = urlsplit(url)
        is_plain = parts.hostname and parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError:
        is_plain = False
    if not is_plain or parts.scheme not in ("http", "https") or "@" in parts.netloc:
        raise UsageError(
            "The server's address must be of the form http://HOST:PORT, with no credentials.",
            hint=f"An API key goes in {KEY_VARIABLE}.",
        )
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} holds characters that an HTTP header can't.")
    with httpx2.Client(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        timeout=httpx2.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
        follow_redirects=False,
        transport=httpx2.HTTPTransport(),  # So no proxy from the environment gets the key.
    ) as client:
        yield Server(url.rstrip("/").removesuffix("/v1"), client, key)
