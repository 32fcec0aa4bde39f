"""Damage valid input, and check that a parser takes it or refuses it with an error of ours.

    @fuzz(text=damaged_json({"format": 1, "files": ["a"]}))
    def test_a_damaged_receipt_is_refused(text, tmp_path):
        (path := tmp_path / "receipt.json").write_bytes(text)
        survives(read_receipt, path, naming="receipt.json")

Runs are seeded and short. FUZZ_EXAMPLES=5000 makes them long.
"""

import json
import os
import signal
import sys
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from adapterctl.errors import AdapterctlError

# Guards against hangs and huge allocations. They say nothing of speed.
CPU_SECONDS, WALL_SECONDS, MORE_BYTES = 20, 300, 2 << 30

ODD_VALUES = (
    *(None, True, False, 0, -1, 1, 3, 2**31, 2**63, 10**40, -(10**40), 10**400),
    *(0.5, -0.0, 1e308, 1e-320, float("nan"), float("inf")),
    *("", " ", "0", "true", "x" * 5000, "é\u202e", "\0", "\ud800", "a\nb", "..", "../x", "{x}"),
    *("(", "*", "(.*)*(.*)*!", "[/bold]"),
    *([], [[]], [None], [-1], [2**40, 2**40], ["x"], [{}], {}, {"": None}, {"x": {"x": 1}}),
)
_ODD_BYTES = (
    b"\0",
    b"\xff" * 8,
    b"\xc3",
    b"\xef\xbb\xbf",
    b"\r",
    b'"',
    b"-",
    b"9" * 20,
    b"[" * 5000,
)
_ODD_JSON = ("[" * 400 + "]" * 400, "[" * 100_000, "9" * 5000, "1e999", '{"x": 1, "x": 2}')
_HOLE = "<odd JSON goes here>"


def fuzz(examples=40, **strategies):
    """Hypothesis's ``given``, with a number of examples that FUZZ_EXAMPLES overrides."""
    chosen = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", examples)))
    return lambda test: chosen(given(**strategies)(test))


@st.composite
def damaged(draw, data, within=None):
    """The bytes with a few pieces changed, added, dropped or repeated, or with the end cut off.

    ``within`` keeps the damage to that many leading bytes: a header, say.
    """
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, min(len(data), within or len(data))))
        head, tail = data[:at], data[at:]
        piece = draw(st.binary(min_size=1, max_size=4) | st.sampled_from(_ODD_BYTES))
        span = draw(st.integers(1, 64))
        ways = (piece + tail[len(piece) :], piece + tail, tail[span:], tail[:span] + tail, b"")
        data = head + ways[draw(st.integers(0, len(ways) - 1))]
    return data


@st.composite
def mutated(draw, value, odd=ODD_VALUES):
    """A JSON or YAML value with a part or two replaced, dropped, repeated or renamed."""
    for _ in range(draw(st.integers(1, 2))):
        path = draw(st.sampled_from([*_paths(value), ()]))
        way = draw(st.sampled_from(("replace", "replace", "replace", "drop", "repeat", "rename")))
        value = _changed(value, path, way, draw(st.sampled_from(odd)))
    return value


def damaged_json(value):
    """The bytes of a JSON file: mutated, damaged, or with text that no value dumps to."""

    def dumped(value, odd=""):
        return json.dumps(value).replace(json.dumps(_HOLE), odd).encode()

    holed = st.builds(dumped, mutated(value, [_HOLE]), st.sampled_from(_ODD_JSON))
    ways = (mutated(value).map(dumped),) * 4 + (damaged(dumped(value)), holed)
    return st.sampled_from(range(len(ways))).flatmap(ways.__getitem__)


def _paths(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (key,)
            yield from ((key, *path) for path in _paths(value[key]))


def _changed(value, path, way, odd):
    if not path:
        return odd
    value, key = value.copy(), path[0]
    if path[1:] or way == "replace":
        value[key] = _changed(value[key], path[1:], way, odd)
    elif way == "drop":
        del value[key]
    elif isinstance(value, list):
        value.insert(key, value[key] if way == "repeat" else odd)
    else:
        value[str(odd)] = value[key] if way == "repeat" else value.pop(key)
    return value


def survives(call, *arguments, naming="", **options):
    """The call's result, or the AdapterctlError that it raised, which must mention ``naming``.

    Any other error, a hang or a huge allocation fails the test.
    """
    try:
        with capped():
            return call(*arguments, **options)
    except AdapterctlError as error:
        refusal = cause = error
    while cause := cause.__cause__ or cause.__context__:
        assert not isinstance(cause, MemoryError), f"It ran out of memory: {refusal}"
    assert str(naming) in str(refusal)
    return refusal


@contextmanager
def capped():
    """Limit time and memory inside the block only, on Linux. Import heavy libraries before it."""
    with ExitStack() as undo:
        if sys.platform == "linux":
            _limit(undo)
        yield


def _limit(undo):
    import resource

    def stop(number, frame):  # What pytest.fail raises gets past `except Exception`.
        pytest.fail(f"It hung: {CPU_SECONDS} s of processor time, or {WALL_SECONDS} s in all.")

    for timer, alarm, seconds in (
        (signal.ITIMER_VIRTUAL, signal.SIGVTALRM, CPU_SECONDS),
        (signal.ITIMER_REAL, signal.SIGALRM, WALL_SECONDS),
    ):
        undo.callback(signal.signal, alarm, signal.signal(alarm, stop))
        undo.callback(signal.setitimer, timer, *signal.setitimer(timer, seconds))
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + MORE_BYTES
    if soft == resource.RLIM_INFINITY or limit < soft:
        undo.callback(resource.setrlimit, resource.RLIMIT_AS, (soft, hard))
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
