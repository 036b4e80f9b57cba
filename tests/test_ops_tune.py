import argparse
import json
import subprocess
import sys
from importlib.resources import files

import pytest

from kernelgate.ops import heuristic, tune


@pytest.mark.parametrize("name", ["sm90", "sm100"])
def test_tables_are_as_tuning_writes_them(name):
    text = (files("kernelgate.ops") / "tables" / f"{name}.json").read_text()
    table = json.loads(text)
    assert tune.render(table["measured"], table["entries"]) == text
    assert {entry["m"] for entry in table["entries"]} <= set(heuristic.ROWS)
    for entry in table["entries"]:
        assert (entry["speedup"] is None) == (table["measured"] is None)
        assert not entry["admitted"] or entry["speedup"] is None or entry["speedup"] >= 1


def test_shapes_are_read_or_refused():
    assert tune.shape("4096X512") == (4096, 512)
    for text in ("4096", "0x8", "8x12"):
        with pytest.raises(argparse.ArgumentTypeError, match="not NxK"):
            tune.shape(text)


def test_tuning_without_the_gpu_keeps_the_table(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (table := tmp_path / "sm90.json").write_text("kept")
    command = [sys.executable, "-m", "kernelgate.ops.tune", "--output", table]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 3
    assert "target's own GPU" in done.stderr
    assert table.read_text() == "kept"
