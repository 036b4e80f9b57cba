from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kernelgate.automation import pins, starter_files

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.parametrize("python", pins.PYTHONS)
def test_an_adopter_gets_a_hashed_pin_for_everything_that_kernelgate_needs(staged, python):
    text = starter_files.files(staged.project)["ci/dependencies.txt"]
    assert "://" not in text
    pinned = {}
    for line in text.replace("\\\n", "").splitlines():
        if not line.startswith("#"):
            written, *hashes = line.split("--hash=sha256:")
            assert hashes
            pin = Requirement(written)
            if pin.marker is None or pin.marker.evaluate({"python_version": python}):
                pinned[pin.name] = str(pin.specifier).removeprefix("==")
    for wanted in map(Requirement, pins.requirements(REPOSITORY / "pyproject.toml")):
        version = pinned.get(canonicalize_name(wanted.name))
        assert version and version in wanted.specifier, f"{wanted}: run `python -m {pins.__name__}`"
