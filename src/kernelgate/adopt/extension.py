"""Reads what an extension's build files say about it, without running them."""

import ast
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from kernelgate.errors import BadInput

PYTHONS = ("3.11", "3.12", "3.13")
TORCH = "2.10.0"  # the last default build with code for both a V100 and a B200
SETUPTOOLS = ("setuptools", "wheel", "packaging")  # a setup.py imports these without declaring them
HARD_CODED = re.compile(
    r"arch=compute_|-arch[= ]sm_|CUDA_ARCHITECTURES\s+[\"'a-z\d]|TORCH_CUDA_ARCH_LIST\W+\d"
)


@dataclass(frozen=True)
class Extension:
    module: str
    pythons: list[str]
    build_requires: list[str]
    run_requires: list[str]
    uses_cmake: bool
    hard_codes_architectures: bool
    variables: dict[str, str]
    notes: list[str]


def inspect(root: Path) -> Extension:
    if not any((root / name).is_file() for name in ("pyproject.toml", "setup.py")):
        raise BadInput(f"No pyproject.toml or setup.py in {root}. Run this at the root of an extension.")
    pyproject, setup_source = _pyproject(root), _text(root / "setup.py")
    setup, project = _setup_arguments(setup_source), pyproject.get("project", {})
    build_files = setup_source + _text(root / "CMakeLists.txt")
    system = pyproject.get("build-system", {})
    build = [*system.get("requires", ()), *setup.get("setup_requires", ())]
    if "setuptools" in system.get("build-backend", "setuptools"):
        build += SETUPTOOLS
    if re.search(r"(import|from) torch\b|find_package\(\s*Torch", build_files):
        build.append("torch")
    run = [*project.get("dependencies", ()), *setup.get("install_requires", ()), "torch", "pytest"]
    notes = list(_notes(build, run))
    torch = _torch(_requirements([*build, *run]))
    name = project.get("name") or setup.get("name") or root.name
    return Extension(
        module=re.sub(r"\W|^(?=\d)", "_", str(name).lower(), flags=re.ASCII),
        pythons=_pythons(project.get("requires-python") or setup.get("python_requires") or ""),
        build_requires=_with_torch(build, torch),
        run_requires=_with_torch(run, torch),
        uses_cmake=(root / "CMakeLists.txt").is_file(),
        hard_codes_architectures=bool(HARD_CODED.search(build_files)),
        variables=_forcing_variables(setup_source),
        notes=notes,
    )


def _text(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def _pyproject(root: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(root / "pyproject.toml"))
    except tomllib.TOMLDecodeError as error:
        raise BadInput(f"pyproject.toml is not valid TOML: {error}. Mend it first.") from None


def _setup_arguments(source: str) -> dict[str, Any]:
    """The arguments of setup() that are literals, or names for literals."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError as error:
        raise BadInput(f"setup.py:{error.lineno}: {error.msg}. Mend it first.") from None
    named = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).split(".")[-1] == "setup"]
    arguments = {}
    for keyword in (keyword for call in calls for keyword in call.keywords):
        try:
            value = ast.literal_eval(named.get(ast.unparse(keyword.value), keyword.value))
        except ValueError:
            continue
        one_text = isinstance(value, str) and keyword.arg in ("setup_requires", "install_requires")
        arguments[keyword.arg or ""] = value.strip().splitlines() if one_text else value
    return arguments


def _requirements(texts: Iterable[str]) -> list[Requirement]:
    try:
        return [Requirement(text) for text in texts]
    except InvalidRequirement as error:
        raise BadInput(f"The build files hold a requirement that is not valid: {error}") from None


def _torch(requirements: list[Requirement]) -> str:
    """A module that links libtorch works only with the torch that built it, so both environments get one pin."""
    allowed = SpecifierSet()
    for requirement in requirements:
        if canonicalize_name(requirement.name) == "torch":
            allowed &= requirement.specifier
    return f"torch=={TORCH}" if TORCH in allowed else f"torch{allowed}"


def _with_torch(texts: list[str], torch: str) -> list[str]:
    lockable = [requirement for requirement in _requirements(texts) if requirement.url is None]
    return sorted({torch if canonicalize_name(r.name) == "torch" else str(r) for r in lockable})


def _pythons(specifier: str) -> list[str]:
    try:
        allowed = [python for python in PYTHONS if f"{python}.99" in SpecifierSet(specifier)]
    except InvalidSpecifier:
        raise BadInput(
            f"The required Python, {specifier!r}, is not a version specifier. Mend it first."
        ) from None
    if not allowed:
        raise BadInput(f"The extension needs Python {specifier}, and gates need one of {', '.join(PYTHONS)}.")
    return allowed


def _forcing_variables(setup_source: str) -> dict[str, str]:
    """Many a setup.py downloads a wheel, or leaves out CUDA where it sees no GPU, unless told not to."""
    names = re.findall(r"""["'](\w*FORCE_(?:BUILD|CUDA))["']""", setup_source)
    wants_true = set(re.findall(r"""["'](\w+)["'][^\n]*==\s*["']TRUE["']""", setup_source))
    return {name: "TRUE" if name in wants_true else "1" for name in sorted(names)}


def _notes(build: list[str], run: list[str]) -> Iterator[str]:
    for requirement in _requirements([*build, *run]):
        if requirement.url:
            yield f"{requirement.name} comes from a URL, which cannot be locked, so it was left out."
        if canonicalize_name(requirement.name) in ("setuptools-scm", "hatch-vcs"):
            yield "Builds see no .git folder. Set SETUPTOOLS_SCM_PRETEND_VERSION under the package's `env`."
