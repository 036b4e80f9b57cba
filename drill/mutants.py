"""Makes copies of a build's wheels with one fault in each. Their RECORDs are wrong, so no audit passes them."""

import io
import zipfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

from drill.faults import Fault, edited
from kernelgate.build.compile import build_variables
from kernelgate.config.variants import Variant
from kernelgate.files import write_atomic
from kernelgate.project import Project
from kernelgate.sandbox.engines import HOST
from kernelgate.sandbox.environments import locked_environment
from kernelgate.sandbox.folders import scratch
from kernelgate.sandbox.messages import failure, say

DSL_SOURCES = ".py"  # in csrc/, only the BF16 cubins are made from Python


def plant(
    project: Project, variant: Variant, faults: Mapping[str, Fault], into: Path, jobs: int
) -> dict[str, Path]:
    """Compiles the faults that edit csrc/, and returns for each an archive of the plugin's files that it changes.

    An archive is named after the faulty sources alone, so it serves for every build of the same csrc/.
    """
    files = (path for path in sorted((project.root / "csrc").rglob("*")) if path.is_file())
    good = {str(path.relative_to(project.root)): path.read_bytes() for path in files if path.suffix != ".pyc"}
    archives, missing = {}, []
    for name, fault in faults.items():
        texts = edited(project.root, fault.edits(variant.target))
        if native := {path: text.encode() for path, text in texts.items() if path in good}:
            digest = sha256(repr((variant.target, variant.python, good | native)).encode()).hexdigest()
            archives[name] = into / f"{name}-{digest[:12]}.zip"
            missing += [] if archives[name].exists() else [(archives[name], native)]

    def compile_share(first: int) -> None:
        with scratch() as work:
            for archive, native in missing[first::jobs]:
                say(f"Planting {archive.stem}")
                write_atomic(archive, _compile(project, variant, work, good, native))

    into.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(compile_share, range(min(jobs, len(missing)))))
    return archives


def _compile(
    project: Project, variant: Variant, work: Path, good: Mapping[str, bytes], edits: Mapping[str, bytes]
) -> bytes:
    """With the locked toolchain. `work` is kept between faults, so that only what differs is compiled again."""
    for path, content in {**good, **edits}.items():
        if not (work / path).exists() or (work / path).read_bytes() != content:
            (work / path).parent.mkdir(parents=True, exist_ok=True)
            (work / path).write_bytes(content)
    environment = locked_environment(project, project.matrix.build_lock(variant), HOST)
    package = next(package for package in project.matrix.packages if not package.pure)
    prefix = environment.prefix
    variables = build_variables(variant.target, project.matrix.targets[variant.target], package) | {
        "CXX": "g++",
        "CUDACXX": f"{prefix}/bin/nvcc",
        "CUDAToolkit_ROOT": f"{prefix}/targets/x86_64-linux",
        "CMAKE_PREFIX_PATH": f"{prefix}:{prefix}/lib/python{variant.python}/site-packages/pybind11",
    }
    # CMake's targets, and the files of each.
    parts = dict(
        ("bf16_cubins", "cubins/*") if path.endswith(DSL_SOURCES) else ("_native", "_native*.so")
        for path in edits
    )
    steps = [["cmake", "--build", "build", "--target", *parts]]
    if not (work / "build").exists():
        steps.insert(0, ["cmake", "-S", "csrc", "-B", "build", "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"])
    with (work / "log").open("wb") as log:
        failed = any(environment.run(step, variables=variables, cwd=work, output=log) for step in steps)
    if failed:
        output = (work / "log").read_text(errors="replace")
        raise failure("a faulty build", output, "Update drill/faults.yaml.")
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_LZMA) as archive:
        for file in (file for pattern in parts.values() for file in (work / "build").glob(pattern)):
            archive.write(file, f"kernelgate_{variant.target}/{file.name}")
    return packed.getvalue()


def make_mutant(root: Path, target: str, fault: Fault, archive: Path | None, good: Path, into: Path) -> None:
    """Writes the `good` wheels to `into`, with the fault's Python files and the files of its archive."""
    texts = edited(root, fault.edits(target))
    members = {
        path.removeprefix("src/"): text.encode() for path, text in texts.items() if path.startswith("src/")
    }
    if archive:
        with zipfile.ZipFile(archive) as compiled:
            members |= {name: compiled.read(name) for name in compiled.namelist()}
    for wheel in good.glob("*.whl"):
        with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(into / wheel.name, "w") as packed:
            for name in source.namelist():
                packed.writestr(name, members.pop(name) if name in members else source.read(name))
    if members:
        raise failure("planting a fault", f"The wheels hold no {min(members)}", "Build them again.")
