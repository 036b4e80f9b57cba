import threading

import pytest

from .scripted import Scripted


@pytest.fixture
def serve():
    servers = []

    def start(**behaviour):
        servers.append(Scripted(**behaviour))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()
