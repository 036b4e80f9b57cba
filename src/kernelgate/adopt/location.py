"""Finds the package to adopt. The pipeline's files go to the root of its repository, where workflows must be."""

import re
from pathlib import Path

from kernelgate.config.build_files import BuildFiles
from kernelgate.errors import BadInput, CannotRun
from kernelgate.git import git

NOT_OURS = {"build", "dist", "docs", "examples", "external", "node_modules", "tests", "third_party", "venv"}
BUILD_TABLE = re.compile(r"(?m)^\W*\[(build-system|project)\b")  # many a pyproject.toml only sets up tools


def locate(start: Path) -> tuple[Path, Path]:
    """The project's root, and the package's folder: `start`, or else the only one for torch, up to two levels below."""
    if not start.is_dir():
        raise BadInput(f"{start} is not a folder. Name the one that has the setup.py or pyproject.toml.")
    start = start.resolve()
    found = [start] if is_package(start) else _packages_below(start)
    if not found:
        raise BadInput(
            f"No package's pyproject.toml or setup.py in {start}. Run this in an extension's folder."
        )
    found = [it for it in found if re.search(r"torch|triton", BuildFiles(it).text)] or found
    if len(found) > 1:
        names = ", ".join(str(folder.relative_to(start)) for folder in found)
        raise BadInput(f"{start} holds several packages: {names}. Name one, as in `kernelgate init FOLDER`.")
    try:
        return Path(git(found[0], "rev-parse", "--show-toplevel").removesuffix("\n")), found[0]
    except CannotRun:  # not a repository yet
        return start, found[0]


def is_package(folder: Path) -> bool:
    pyproject = folder / "pyproject.toml"
    declared = pyproject.is_file() and BUILD_TABLE.search(pyproject.read_text("utf-8-sig", errors="replace"))
    return bool(declared) or (folder / "setup.py").is_file()


def _packages_below(start: Path) -> list[Path]:
    def ours(folder: Path) -> bool:
        return not any(part in NOT_OURS or part[0] == "." for part in folder.relative_to(start).parts)

    levels = (
        [it for it in sorted(start.glob(depth)) if ours(it) and is_package(it)] for depth in ("*/", "*/*/")
    )
    return next(filter(None, levels), [])
