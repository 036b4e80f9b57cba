"""Writes the pipeline's files into an extension's repository, and overwrites nothing."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

import jinja2

from kernelgate.adopt.extension import inspect
from kernelgate.automation import starter_files
from kernelgate.project import MATRIX, POLICY, Project
from kernelgate.sandbox.images import DOCKERFILE

SCREENS = Path("ci/screens.py")
IGNORED = ("/dist/", "/evidence/", "/releases/", "/.nox/", "__pycache__/")


def init(root: Path) -> Iterator[str]:
    """Yields what to tell the user, a line at a time."""
    extension = inspect(root)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelgate.adopt"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters["quote"] = json.dumps
    for path in (MATRIX, POLICY, SCREENS, DOCKERFILE):
        yield _write(root, path, templates.get_template(f"{path.name}.jinja").render(extension=extension))
    for name, text in starter_files.files(Project(root)).items():
        yield _write(root, Path(name), text)
    if not (root / ".gitignore").exists():
        yield _write(root, Path(".gitignore"), "".join(f"{pattern}\n" for pattern in IGNORED))
    elif absent := [pattern for pattern in IGNORED if not _ignored(root, pattern)]:
        yield f"note: Add {' '.join(absent)} to .gitignore, since an untracked file blocks a release."
    yield from (f"note: {note}" for note in extension.notes)
    yield f"\nNext: describe your kernels in {SCREENS}, run `kernelgate lock`, commit, and `kernelgate build sm90`."


def _write(root: Path, path: Path, text: str) -> str:
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    try:
        file = (root / path).open("x", encoding="utf-8")
    except FileExistsError:
        return f"kept   {path}"
    try:
        with file:
            file.write(text)
    except OSError:
        (root / path).unlink()  # or the next run would keep half a file
        raise
    return f"wrote  {path}"


def _ignored(root: Path, pattern: str) -> bool:
    command = ["git", "-C", str(root), "check-ignore", "--quiet", f"{pattern.strip('/')}/file"]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0
