"""From the near machine's staged folder to the far one's, without a connection between them."""

import io

import pytest

from kernelgate.errors import CannotRun
from kernelgate.gates.remote.far import files
from kernelgate.gates.remote.packing import Packing


@pytest.fixture
def packing(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELGATE_CACHE", str(tmp_path))
    (private := tmp_path / "private/empty").mkdir(parents=True)
    (weights := tmp_path / "weights").write_text("1 2 3")
    (private.parent / "model").symlink_to(weights)
    (script := private.parent / "script").write_text("code")
    script.chmod(0o755)
    return Packing(private.parent, [private, weights], tmp_path / "run")


def send(packing):
    wanted = files.lacking(packing.entries)
    for digest, size in wanted.items():
        files.receive(digest, size, io.BytesIO(packing.sources[digest].read_bytes()).read)
    return sorted(packing.sources[digest].name for digest in wanted)


def test_a_file_travels_once_and_again_if_a_gate_wrote_to_it(packing):
    assert send(packing) == ["script", "weights"]
    files.lay_out(packing.entries, packing.run)
    there = packing.run / "given/0"
    assert (there / "empty").is_dir() and (there / "script").stat().st_mode & 0o100
    assert (there / "model").resolve().is_relative_to(packing.run)
    assert (there / "model").read_text() == "1 2 3"
    assert send(packing) == []
    (there / "script").write_text("edit")  # a copy
    (there / "model").chmod(0o644)
    (there / "model").write_text("3 2 1")  # the stored file itself
    assert send(packing) == ["weights"]


def test_a_file_that_changed_on_the_way_is_refused(packing, tmp_path):
    (tmp_path / "weights").write_text("3 2 1")
    with pytest.raises(CannotRun, match="changed while"):
        send(packing)
