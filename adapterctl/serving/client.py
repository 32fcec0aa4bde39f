"""The few calls that we make of a vLLM server."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

import httpx2
import pydantic

from adapterctl.documents import Json
from adapterctl.errors import InputError, UsageError, size
from adapterctl.serving import replies
from adapterctl.serving.probes import is_logprob

Reply = TypeVar("Reply", bound=pydantic.BaseModel)

KEY_VARIABLE = "VLLM_API_KEY"  # The one that the server itself reads.
MAX_REPLY_BYTES = 64_000_000  # The longest is the list of models, at about 600 bytes for each.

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
    def __init__(self, address: str, client: httpx2.Client, key: str) -> None:
        self.address, self._client, self._key = address, client, key

    def models(self) -> Models:
        cards = self._read(replies.Cards, self._call("models"), "a list of models").data
        if not (bases := [card.id for card in cards if not card.parent]):
            raise InputError(f"{self.address} lists no base model.")
        return Models(bases[0], {card.id: card.root or "" for card in cards if card.parent})

    def logprobs(self, model: str, prompts: list[list[int]]) -> list[float]:
        """Of each token but the first. One at a time: several at once can stop a CPU engine."""
        found, what = [], "the prompt's log-probabilities"
        for prompt in prompts:
            request = {"model": model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
            reply = self._call("completions", request | {"echo": True, "logprobs": 0})
            scores = self._read(replies.Completion, reply, what).choices[0].logprobs.token_logprobs
            values = [v for v in scores[1 : len(prompt)] if v is not None and is_logprob(v)]
            if len(values) < len(prompt) - 1:
                raise self._unlike_vllm(what)
            found += values
        return found

    def load(self, name: str, path: str) -> None:
        self._call("load_lora_adapter", {"lora_name": name, "lora_path": path})

    def unload(self, name: str) -> None:
        self._call("unload_lora_adapter", {"lora_name": name})

    def _call(self, route: str, body: Json | None = None) -> bytes:
        where = f"{self.address}/v1/{route}"
        status, reply = self._exchange(where, body)
        if 200 <= status < 300:
            return reply
        text, hint = reply.decode(errors="replace"), ""
        if status in (401, 403):
            hint = f"{'Check the' if self._key else 'Put its'} API key in {KEY_VARIABLE}."
        elif 300 <= status < 400:
            hint = "A redirect is never followed. Give the server's own address."
        elif status == 404 and route.endswith("_adapter"):
            hint = _NO_RUNTIME_API
            if "error" in text:  # From the route itself.
                hint = "If the server sees the bundle at another path, pass --server-path."
        kind = NotFoundError if status == 404 else InputError
        raise kind(f"{where} answered {status}: {self._quote(text)}", hint=hint)

    def _exchange(self, where: str, body: Json | None) -> tuple[int, bytes]:
        reply, deadline = bytearray(), time.monotonic() + _ANSWER_SECONDS
        try:
            with self._client.stream("POST" if body else "GET", where, json=body) as response:
                for chunk in response.iter_raw():  # Raw, so that nothing can unpack to more.
                    reply += chunk
                    if len(reply) > MAX_REPLY_BYTES:
                        raise InputError(f"{where} answered with over {size(MAX_REPLY_BYTES)}.")
                    if time.monotonic() > deadline:
                        raise InputError(f"{where} took over {_ANSWER_SECONDS} s to answer.")
        except (httpx2.HTTPError, httpx2.InvalidURL, UnicodeError) as error:
            reason = self._quote(str(error) or type(error).__name__)
            raise InputError(f"Can't reach {where}: {reason}.") from None
        return response.status_code, bytes(reply)

    def _read(self, kind: type[Reply], reply: bytes, what: str) -> Reply:
        try:
            return kind.model_validate_json(reply)
        except pydantic.ValidationError:  # Its text quotes the reply, which may hold the key.
            raise self._unlike_vllm(what) from None

    def _unlike_vllm(self, what: str) -> InputError:
        return InputError(f"{self.address} did not answer with {what}, as vLLM does.")

    def _quote(self, text: str) -> str:
        """A server or a proxy may repeat the key that it was sent."""
        hidden = text.replace(self._key, "***") if self._key else text
        return " ".join(hidden[:_LONGEST_QUOTE].split())


@contextmanager
def connect(url: str) -> Iterator[Server]:
    """Sends nothing yet. No error here repeats the address, since it may hold a password."""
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
    credentials = {"Authorization": f"Bearer {key}"} if key else {}
    with httpx2.Client(
        headers={"Accept-Encoding": "identity"} | credentials,
        timeout=httpx2.Timeout(_ANSWER_SECONDS, connect=_CONNECT_SECONDS),
        follow_redirects=False,
        transport=httpx2.HTTPTransport(),  # So no proxy from the environment gets the key.
    ) as client:
        yield Server(url.rstrip("/").removesuffix("/v1"), client, key)
