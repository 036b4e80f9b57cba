import tarfile
from pathlib import Path

import pytest


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def stored(request):
    """What one release wrote. make.py says how."""
    return request.param


@pytest.fixture
def unpack(stored, tmp_path):
    def into_project(archive):
        with tarfile.open(stored / archive) as tar:
            tar.extractall(tmp_path / "project", filter="data")
        return tmp_path / "project"

    return into_project
