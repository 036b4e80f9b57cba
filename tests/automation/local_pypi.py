"""The real twine, and a real index server on loopback."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from wsgiref.simple_server import make_server


@contextmanager
def index_server(folder):
    import pypiserver

    folder.mkdir()
    app = pypiserver.app(roots=[str(folder)], authenticate=[], password_file=".", disable_fallback=True)
    with make_server("127.0.0.1", 0, app) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def upload(folder, url):
    """As PyPA's action does, once it has its token."""
    login = ["--repository-url", url, "--username=__token__", "--password=none", "--non-interactive"]
    for arguments in (["check"], ["upload", f"--config-file={os.devnull}", *login]):
        subprocess.run([sys.executable, "-m", "twine", *arguments, *folder.iterdir()], env={}, check=True)
