"""The `tests` gate loads this file in an environment that has only the wheels, so it imports little."""

import pytest


@pytest.fixture(autouse=True)
def _not_a_runner(monkeypatch):
    """On a real runner, tests must neither sign with its key nor write to its archive."""
    monkeypatch.delenv("KERNELGATE_SIGNING_KEY", raising=False)
    monkeypatch.delenv("KERNELGATE_EVIDENCE_ARCHIVE", raising=False)


@pytest.fixture
def staged(tmp_path):
    """A committed project with nothing built yet."""
    from .staged import Staged

    return Staged(tmp_path)


@pytest.fixture
def ready(staged):
    """That project, with all that its stable channel needs."""
    staged.complete("sm70")
    staged.complete("sm100")
    return staged
