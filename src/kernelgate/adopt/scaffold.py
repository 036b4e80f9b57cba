"""Writes the pipeline's files into an extension's repository, and overwrites nothing."""

import json
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jinja2

from kernelgate.adopt.extension import Extension, inspect
from kernelgate.adopt.location import locate
from kernelgate.adopt.package_set import PackageSet
from kernelgate.automation import starter_files, workflows
from kernelgate.build.flake import plan
from kernelgate.config.architecture import Architecture
from kernelgate.config.build_files import read_text
from kernelgate.config.platforms import BUILDER
from kernelgate.errors import BadInput
from kernelgate.gpu import first_gpu
from kernelgate.project import MATRIX, POLICY, Project
from kernelgate.sandbox.images import DOCKERFILE

SCREENS = Path("ci/screens.py")
FLAKE = Path("flake.nix")
IGNORED = ("/dist/", "/evidence/", "/releases/", "/.nox/", "__pycache__/")


def init(start: Path, flake: bool = False, gpu: str | None = None) -> Iterator[str]:
    """Yields what to tell the user, a line at a time. `gpu` is the maintainer's, if it is not in this machine."""
    root, folder = locate(start)
    extension = inspect(root, folder, _own_gpu(gpu))
    if root != Path.cwd().resolve():
        yield f"The pipeline's files go to {root}"
    for path in (MATRIX, POLICY, DOCKERFILE, *([FLAKE] if flake else [])):
        yield _write(root, path, _render(path, extension, (root / SCREENS).is_file()))
    project = Project(root)
    if flake:
        yield _write(root, plan.EXPRESSION, plan.TEMPLATE.read_text())
    for name, text in starter_files.files(project).items():
        yield _write(root, Path(name), text)
    ignored = [*IGNORED, "/result"] if flake else IGNORED  # the link that Nix makes
    ignored = [*ignored, "/wheelhouse/"] if extension.workflows.other_systems else ignored  # for `prebuilt`
    if not (root / ".gitignore").exists():
        yield _write(root, Path(".gitignore"), "".join(f"{pattern}\n" for pattern in ignored))
    elif absent := [pattern for pattern in ignored if not _ignored(root, pattern)]:
        yield f"note: Add {' '.join(absent)} to .gitignore, so that they are not committed."
    yield from (f"note: {note}" for note in (*_in_the_way(project, extension.packages), *extension.notes))
    if gpus := extension.packages.gpus:
        yield f"note: The channel rehearsal is gated on an {gpus.own.device_name} GPU. `--gpu` names another."
    yield f"\nNext: run `kernelgate lock`, commit, and `kernelgate build {next(iter(project.matrix.targets))}`."


def _render(path: Path, extension: Extension, has_screens: bool) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelgate.adopt"),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    templates.filters["quote"] = partial(json.dumps, ensure_ascii=False)
    template = templates.get_template(f"{path.name}.jinja")
    return template.render(extension=extension, has_screens=has_screens, builder=BUILDER.name)


def _in_the_way(project: Project, packages: PackageSet) -> Iterator[str]:
    """The project's own files that have the name of one of the pipeline's."""
    for path in map(packages.path, packages.builds):
        if path not in (it.path for it in project.matrix.packages):
            yield f"{MATRIX} was there before. Add `- path: {path}` to its `packages`."
    if "ROOTFS" not in read_text(project.root / DOCKERFILE):
        yield f"Container builds need kernelgate's own {DOCKERFILE}. Rename yours, and run `init` again."
    if "kernelgate" not in read_text(project.root / "noxfile.py"):
        lines = "; ".join(filter(None, starter_files.NOXFILE.splitlines()))
        yield f"For the pipeline's sessions, add to your noxfile.py: {lines}"
    needed = (it for it in workflows.generate(project) if "actionlint" not in it)
    own = [path for path in needed if workflows.is_the_users(project, path)]
    if "kernelgate" not in read_text(project.root / starter_files.REQUIREMENTS_FILE):
        own.append(starter_files.REQUIREMENTS_FILE)
    if own:
        yield f"To release from GitHub, rename your own {' and '.join(own)}, and run `init` again."


def _own_gpu(spelling: str | None) -> Architecture | None:
    if spelling is None:
        found = first_gpu()
        return Architecture.parse(found.capability) if found else None
    try:
        return Architecture.parse(Architecture.parse(spelling).capability)
    except ValueError as error:
        raise BadInput(f"--gpu: {error}") from None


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
