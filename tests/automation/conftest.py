import os
import shlex
import threading

import pytest

from kernelgate.config.matrix import Environment
from kernelgate.sandbox.images import host_prefix
from kernelgate.sandbox.locks import CondaPackage, Lock
from tests.automation.local_pypi import index_server
from tests.automation.mock_github import HOST, REPOSITORY, MockGitHub

GH = CondaPackage(
    name="gh",
    version="2.102.0",
    build="hfc2019e_0",
    sha256="7c7d9b68063b4a3588190fd82efba2c81a13d361250f4e09e57888ae2ea2cb6f",
)


@pytest.fixture
def local_pypi(tmp_path):
    with index_server(tmp_path / "pypi") as url:
        yield url


@pytest.fixture
def mock_github(remote, tmp_path, monkeypatch):
    """Puts the real `gh` on PATH. It inherits only the token, and can reach only the server that is returned."""
    gh = host_prefix("gh", Lock(format=1, requested=Environment(), conda=(GH,)), python="") / "bin/gh"
    with MockGitHub(remote) as server:
        proxy = f"http://127.0.0.1:{server.server_port}"
        variables = [f"HTTP_PROXY={proxy}", f"HTTPS_PROXY={proxy}", f"HOME={tmp_path / 'gh-home'}"]
        variables += [f"GH_HOST={HOST}", f"GH_REPO={REPOSITORY}"]
        variables += ["GH_NO_UPDATE_NOTIFIER=1", "GH_TELEMETRY=false", "DO_NOT_TRACK=1"]
        program = tmp_path / "bin/gh"
        program.parent.mkdir()
        command = shlex.join([*variables, str(gh)])
        program.write_text(f'#!/bin/sh\nexec env -i PATH="$PATH" GH_TOKEN="$GH_TOKEN" {command} "$@"\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
    assert not server.unexpected
