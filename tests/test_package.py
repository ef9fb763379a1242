import subprocess
import sys

import pytest

import hutch


def test_importing_hutch_loads_nothing_else():
    program = "import sys; before = set(sys.modules); import hutch; print(*set(sys.modules) - before)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["hutch"]


def test_every_public_name_exists():
    assert all(getattr(hutch, name) for name in hutch.__all__)
    assert dir(hutch) == sorted(hutch.__all__)
    with pytest.raises(AttributeError):
        _ = hutch.Agnet
