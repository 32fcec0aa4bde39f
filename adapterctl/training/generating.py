"""Generate with bases and their adapters, side by side. Slow to import."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from adapterctl import nn
from adapterctl.errors import InputError
from adapterctl.evaluation.opening import reference_to
from adapterctl.evaluation.subjects import Subject
from adapterctl.runtime import mixing
from adapterctl.runtime.hosting import Host
from adapterctl.runtime.language import LanguageModel
from adapterctl.runtime.loading import Reference, inference

_ROWS_AT_A_TIME = 64

Member = tuple[Subject, Reference]


@dataclass(frozen=True, slots=True)
class Request:
    prompts: Sequence[str]
    chat: bool | None  # None for the way that the adapters were trained.
    most_new: int


class Written(NamedTuple):
    subject: Subject
    chat: bool
    texts: list[str]  # For each prompt.


def generate(
    families: list[list[Subject]], request: Request, device: str, trust_remote_code: bool
) -> list[Written]:
    """Each family is a base, then what was made from it. The result is in that order too."""
    host = Host(device)
    found: dict[int, Written] = {}
    checked = [[(s, reference_to(s, trust_remote_code)) for s in family] for family in families]
    for base, *others in checked:
        shared = [member for member in others if _can_share(member, base[0])]
        alone = [[member] for member in others if not _can_share(member, base[0])]
        chats = {id(s): not s.plain_prompts for s, _ in others}
        chats[id(base[0])] = any(chats.values())  # The adapters' way, unless they differ.
        for members in ([base, *shared], *alone):
            with inference():
                found |= {id(w.subject): w for w in _together(host, members, request, chats)}
    return [found[id(subject)] for family in families for subject in family]


def _can_share(member: Member, base: Subject) -> bool:
    subject, reference = member
    bindings = [attachment.binding for attachment in reference.attachments]
    return subject.files == base.files and any(map(mixing.can_mix, bindings))


def _tokens(model: LanguageModel, text: str, chat: bool, most_new: int, where: str) -> list[int]:
    """As in a server and in `train`, a chat has a start token only if its template writes one."""
    if not chat:
        return model.prompt(text, most_new, where)
    text = model.chat([{"role": "user", "content": text}])
    started = model.prompt(text, most_new, where)  # It refuses one that is too long.
    return model.tokenizer.encode(text, add_special_tokens=False) or started


def _together(
    host: Host, members: list[Member], request: Request, by_default: dict[int, bool]
) -> Iterator[Written]:
    """The first is loaded as a model, and the others are LoRA adapters that share its batches."""
    (first, reference), *others = members
    model = LanguageModel(first.label, *host.open(reference, first.files))
    has_template = bool(model.tokenizer.chat_template)
    if request.chat and not has_template:
        raise InputError(f"{first.label} has no chat template.", hint="Drop --chat.")
    chats = [
        has_template and by_default[id(subject)] if request.chat is None else request.chat
        for subject, _ in members
    ]
    rows = [
        _tokens(model, text, chat, request.most_new, f"Prompt {number}")
        for chat in chats
        for number, text in enumerate(request.prompts, 1)
    ]
    each, ids = len(request.prompts), [nn.NO_ADAPTER, *range(len(others))]
    bindings = [found.attachments[0].binding for _, found in others]
    with mixing.mixed(model.network.model, bindings) as select:
        texts = model.generate(
            rows,
            (),
            request.most_new,
            _ROWS_AT_A_TIME,
            lambda batch: select([ids[row // each] for row in batch]),
        )
    for n, (subject, _) in enumerate(members):
        yield Written(subject, chats[n], texts[n * each : (n + 1) * each])
