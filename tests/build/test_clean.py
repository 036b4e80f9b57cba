"""The engines' images are shared with all else on the machine, so these tests count in thousands of days."""

import io
import os
import subprocess
import sys
import tarfile
import time
import uuid

import pytest

from kernelgate.mutex import locked
from kernelgate.sandbox.engines import ENGINES
from kernelgate.sandbox.last_use import marker, note_use
from tests.extensions import toolchain

LONG_AGO = (0, 0)


def clean(*options):
    command = [sys.executable, "-m", "kernelgate", "clean", "--days", "5000", *options]
    return subprocess.check_output(command, text=True)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGATE_CACHE", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize("engine", ["docker", "podman"])
def test_an_image_goes_when_it_has_lain_unused(cache, engine):
    tag, layer = f"localhost/kernelgate:test-{uuid.uuid4().hex}", io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(tag[-8:]))
    subprocess.run([engine, "import", "-", tag], input=layer.getvalue(), check=True, capture_output=True)
    assert abs(ENGINES[engine].installed()[tag] - time.time()) < 600
    note_use(engine, tag)
    os.utime(marker(engine, tag), LONG_AGO)
    assert clean("--dry-run") == f"Would remove {tag} ({engine})\n"
    assert clean() == f"Removed {tag} ({engine})\n"
    assert tag not in ENGINES[engine].installed()


def test_what_is_in_use_or_was_used_of_late_stays(cache):
    names = [
        "environments/old",
        "environments/used",
        "objects/old",
        "objects/held",
        "objects/new",
        "packages/uv",
    ]
    for name in names:
        (cache / name / "file").mkdir(parents=True)
        if name != "objects/new":
            os.utime(cache / name, LONG_AGO)
    note_use("host", str(cache / "environments/used"))
    clean("--dry-run")
    assert all((cache / name).exists() for name in names)
    with locked(cache / "objects/held"):
        clean()
    assert [name for name in names if (cache / name).exists()] == [names[1], *names[3:5]]


def test_running_in_an_environment_counts_as_using_it():
    assert time.time() - marker("host", str(toolchain().prefix)).stat().st_mtime < 3 * 60 * 60
