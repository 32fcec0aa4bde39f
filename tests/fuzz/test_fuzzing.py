"""The guards that the other fuzz tests rely on."""

import re
import signal
import sys

import pytest

from adapterctl.errors import InputError
from tests.support import fuzzing
from tests.support.fuzzing import survives

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The caps are Linux's.")


def test_a_hang_fails_and_leaves_no_timer(monkeypatch):
    monkeypatch.setattr(fuzzing, "CPU_SECONDS", 0.02)
    with pytest.raises(pytest.fail.Exception, match="hung"):
        survives(re.match, "(a*)*b", "a" * 50)
    assert signal.getitimer(signal.ITIMER_REAL) == (0, 0)


def test_a_huge_allocation_fails_even_if_it_is_caught_and_the_cap_is_lifted():
    def greedy():
        try:
            return bytes(3 << 30)
        except MemoryError as error:
            raise InputError("Bad file.") from error

    with pytest.raises(AssertionError, match="out of memory"):
        survives(greedy)
    assert len(greedy()) == 3 << 30  # Untouched pages cost nothing.
