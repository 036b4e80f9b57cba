"""Makes copies of a build's wheels with one fault in each. Their RECORDs are wrong, so no audit passes them."""

import shutil
import zipfile
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from drill.faults import Fault, edited
from kernelgate.build.compile import build_variables
from kernelgate.build.record import wheel_digests
from kernelgate.config.variants import Variant
from kernelgate.project import Project
from kernelgate.sandbox.engines import HOST
from kernelgate.sandbox.environments import locked_environment
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.messages import failure, say


def make_mutants(
    project: Project, target: str, python: str, good: Path, faults: Mapping[str, Fault], into: Path
) -> dict[str, Path]:
    """Each fault's folder under `into`. One that was made from the same wheels and edits is used again."""
    folders = {}
    with scratch() as work:
        shutil.copytree(project.root / "csrc", work / "csrc")
        for name, fault in faults.items():
            texts = edited(project.root, fault.edits(target))
            folders[name] = (
                into / f"{name}-{sha256(repr((wheel_digests(good), texts)).encode()).hexdigest()[:12]}"
            )
            if folders[name].exists():
                continue
            say(f"Planting {name}")
            members = {path.removeprefix("src/"): text.encode() for path, text in texts.items()}
            if native := {path: text for path, text in texts.items() if path.startswith("csrc/")}:
                members |= _compile(project, target, python, work, native)
            (work / name).mkdir()
            for wheel in good.glob("*.whl"):
                _repack(wheel, work / name / wheel.name, members)
            into.mkdir(parents=True, exist_ok=True)
            shutil.move(work / name, folders[name])
    return folders


def _compile(
    project: Project, target: str, python: str, work: Path, texts: dict[str, str]
) -> dict[str, bytes]:
    """With the locked toolchain, in one build tree, so that only the edited files are compiled again."""
    settings = project.matrix.targets[target]
    environment = locked_environment(project, project.matrix.build_lock(Variant(target, python)), HOST)
    package = next(package for package in project.matrix.packages if not package.pure)
    prefix = environment.prefix
    variables = build_variables(target, settings, package) | {
        "CXX": "g++",
        "CUDACXX": f"{prefix}/bin/nvcc",
        "CUDAToolkit_ROOT": f"{prefix}/targets/x86_64-linux",
        "CMAKE_PREFIX_PATH": f"{prefix}:{prefix}/lib/python{python}/site-packages/pybind11",
    }
    steps = [
        ["cmake", "-S", "csrc", "-B", "build", "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"],
        ["cmake", "--build", "build"],
        ["cmake", "--install", "build", "--prefix", "installed"],
    ]
    shutil.rmtree(work / "installed", ignore_errors=True)
    for path, text in texts.items():
        (work / path).write_text(text, encoding="utf-8")
    with (work / "log").open("wb") as log:
        failed = any(environment.run(step, variables=variables, cwd=work, output=log) for step in steps)
    if failed:
        raise failure(
            "a faulty build", (work / "log").read_text(errors="replace"), "Update drill/faults.yaml."
        )
    for path in texts:
        shutil.copyfile(project.root / path, work / path)
    files = (work / "installed").glob(f"kernelgate_{target}/*")
    return {str(file.relative_to(work / "installed")): file.read_bytes() for file in files}


def _repack(wheel: Path, copy: Path, members: Mapping[str, bytes]) -> None:
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(copy, "w") as packed:
        for member in source.infolist():
            packed.writestr(member, members.get(member.filename) or source.read(member))
