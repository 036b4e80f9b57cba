"""Staged releases of wheels that really install, and a web server on loopback for them."""

import json
import shutil
import sysconfig
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from kernelgate.build.record import wheel_digests
from kernelgate.files import sha256_file
from kernelgate.release.promote import promote
from kernelgate.sandbox.locks import Lock, PipPackage, request

PYTHON = sysconfig.get_python_version()
TAGS = "{0}-{0}-manylinux_2_17_x86_64".format("cp" + PYTHON.replace(".", ""))


def write_wheel(folder, name, version, source="", requires=(), tags=TAGS, more=None):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-{tags}.whl", f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", "Requires-Python: >=3.10"]
    files = (more or {}) | {
        f"{name}.py": source,
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {it}" for it in requires), ""]),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tags}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{it},,\n" for it in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in files.items():
            archive.writestr(zipfile.ZipInfo(member), text)
    return path


def write_gate_lock(project, variant, torch_wheel):
    which, version = project.matrix.gate_lock(variant), torch_wheel.name.split("-")[1]
    torch = PipPackage(name="torch", version=version, sha256=[sha256_file(torch_wheel)])
    lock = Lock(format=1, requested=request(project, which), conda=(), pip=[torch])
    (project.root / which.path).write_text(lock.text())


def release(staged, version, channel="stable", source=""):
    """Builds, gates and promotes. Each wheel's module says which variant it is."""
    staged.commit()
    project = staged.project
    for target in project.policy.channels[channel].targets:
        folder = staged.build(target, PYTHON, version).parent
        next(folder.glob("*.whl")).unlink()
        write_wheel(folder, "demo_ops", f"{version}+{target}", f"print({target!r}, {version!r}){source}")
        record = json.loads((folder / "build.json").read_text()) | {"wheels": wheel_digests(folder)}
        (folder / "build.json").write_text(json.dumps(record))
        for gate in project.policy.gates_for(target):
            staged.gate(target, gate, python=PYTHON)
    folder, _ = promote(project, channel)
    shutil.rmtree(project.dist)
    return folder


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
