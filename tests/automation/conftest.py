import os
import sys
from pathlib import Path

import pytest


@pytest.fixture
def github_releases(tmp_path, monkeypatch):
    """Puts a stand-in for `gh` on PATH, and returns the folder that it publishes to."""
    program, releases = tmp_path / "bin/gh", tmp_path / "github-releases"
    releases.mkdir()
    program.parent.mkdir()
    program.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("fake_gh.py")}" "$@"\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_GH", str(releases))
    return releases
