"""What a package needs to be built, run and tested."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from kernelgate.config.build_files import BuildFiles, flatten, read_text, without_comments
from kernelgate.errors import BadInput
from kernelgate.sandbox.locks import GATE_TOOLS

# Modules that every environment of their kind has, mostly because torch or pytest brings them.
ALWAYS_THERE = {
    *("torch", "torchgen", "functorch", "triton", "sympy", "networkx", "filelock", "fsspec"),
    *("typing_extensions", "pytest", "_pytest", "setuptools", "distutils", "packaging", "kernelgate"),
}
# Module -> distribution, for those that projects use without declaring them. No other name is guessed, since
# anyone may own the distribution that is called like a module.
CALLED_ALIKE = (
    *GATE_TOOLS.pip,
    *("einops", "transformers", "tokenizers", "huggingface_hub", "datasets", "accelerate", "timm"),
    *("torchvision", "torchaudio", "pandas", "matplotlib", "tqdm", "psutil", "requests", "pybind11"),
    *("Cython", "ninja", "sentencepiece", "hypothesis", "parameterized", "expecttest"),
)
WELL_KNOWN = {name: name for name in CALLED_ALIKE} | {
    "PIL": "pillow",
    "cv2": "opencv-python-headless",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
# Modules that later releases of their distribution lack.
REMOVED = {"pkg_resources": "setuptools<81"}
REQUIREMENT_FILES = ("*requirements*.txt", "requirements/*.txt", "test*/*requirements*.txt")


@dataclass(frozen=True)
class Requirements:
    files: BuildFiles
    computed: Mapping[str, list[str]] = field(
        default_factory=dict
    )  # the arguments of setup(), from a dry run
    workflows: str = ""

    @cached_property
    def arguments(self) -> dict[str, list[str]]:
        return self.files.arguments | dict(self.computed)

    @property
    def name(self) -> str:
        return self._stated("name") or self.files.folder.name

    @property
    def version(self) -> str:
        """Empty if it is computed in a way that was not followed."""
        return version if (version := self._stated("version"))[:1].isdigit() else ""

    def _stated(self, key: str) -> str:
        return str(self.files.table("project").get(key) or "".join(self.arguments.get(key, ())))

    @property
    def python(self) -> SpecifierSet:
        in_setup = "".join(self.arguments.get("python_requires", ()))
        specifier = self.files.table("project").get("requires-python") or in_setup
        try:
            return SpecifierSet(specifier)
        except InvalidSpecifier:
            raise BadInput(
                f"The required Python, {specifier!r}, is not a version specifier. Mend it first."
            ) from None

    @property
    def torch(self) -> SpecifierSet:
        allowed = SpecifierSet()
        for requirement in (*self.build, *self.run):
            here = requirement.marker is None or requirement.marker.evaluate()
            if canonicalize_name(requirement.name) == "torch" and here:
                allowed &= requirement.specifier
        return allowed

    @cached_property
    def build(self) -> list[Requirement]:
        in_pyproject = self.files.table("build-system").get("requires", ())
        return _parse([*in_pyproject, *self.arguments.get("setup_requires", ())])

    def for_building(self, imported: Iterable[str]) -> list[Requirement]:
        """What it declares, and what brings the modules that its setup.py has `imported`."""
        declared = {canonicalize_name(it.name) for it in self.build}
        found = {it: self.providing(it) for it in imported if it not in ALWAYS_THERE}
        more = [
            it
            for name, it in found.items()
            if it and (name in REMOVED or canonicalize_name(it.name) not in declared)
        ]
        return [*self.build, *more]

    @cached_property
    def run(self) -> list[Requirement]:
        if "dependencies" in self.files.table("project"):
            return _parse(self.files.table("project")["dependencies"])
        names = flatten(self.files.table("tool", "setuptools", "dynamic", "dependencies"))
        return _parse(self.files.read_all(names) or self.arguments.get("install_requires", ()))

    @property
    def unread(self) -> bool:
        """The package has requirements, which are nowhere to be seen."""
        named = re.search(r"\binstall_requires\s*=", without_comments(self.files.setup))
        dynamic = "dependencies" in self.files.table("project").get("dynamic", ())
        return bool(named or dynamic) and not self.run and "install_requires" not in self.arguments

    @cached_property
    def mentioned(self) -> list[Requirement]:
        """All that the project names anywhere: in extras, groups, files of requirements and its workflows."""
        texts = [
            *self.arguments.get("tests_require", ()),
            *self.arguments.get("extras_require", ()),
            *flatten(self.files.table("project", "optional-dependencies")),
            *flatten(self.files.table("dependency-groups")),
            *map(read_text, self._requirement_files),
        ]
        for arguments in re.findall(r"pip3? install (.*)", self.workflows.replace("\\\n", " ")):
            texts += [word.strip("\"'") for word in arguments.split()]
        return [*self.run, *_valid(texts), *self.build]

    @property
    def for_testing(self) -> list[Requirement]:
        """What it names for running, testing or developing it, and can be taken from the index."""
        tables = self.files.table("project", "optional-dependencies") | self.files.table("dependency-groups")
        named = {name: flatten(it) for name, it in tables.items()} | {
            str(it.relative_to(self.files.folder)): [read_text(it)] for it in self._requirement_files
        }
        texts = [*self.arguments.get("tests_require", ())]
        texts += [it for name, lines in named.items() if re.search("test|dev", name) for it in lines]
        unwanted = {*self._elsewhere, *map(canonicalize_name, [self.name, *ALWAYS_THERE])}
        found = dict.fromkeys([*self.run, *_valid(texts)])
        return [it for it in found if canonicalize_name(it.name) not in unwanted]

    @property
    def _requirement_files(self) -> list[Path]:
        return [it for pattern in REQUIREMENT_FILES for it in sorted(self.files.folder.glob(pattern))]

    @cached_property
    def _elsewhere(self) -> set[str]:
        """The index may have somebody else's package under the name of one that the project takes from elsewhere."""
        sources = self.files.table("tool", "uv", "sources")
        return {
            *(canonicalize_name(it.name) for it in self.mentioned if it.url),
            *(canonicalize_name(name) for name, it in sources.items() if "index" not in str(it)),
        }

    def providing(self, module: str) -> Requirement | None:
        """The requirement that a module comes from, by their names: tvm_ffi is in apache-tvm-ffi."""
        if module in REMOVED:
            return Requirement(REMOVED[module])
        name = canonicalize_name(WELL_KNOWN.get(module, module))
        named = [(canonicalize_name(it.name), it) for it in self.mentioned]
        usable = [(own, it) for own, it in named if own not in self._elsewhere]
        if exact := [it for own, it in usable if own == name]:
            return exact[0]
        if module in WELL_KNOWN:
            return Requirement(name)
        return next((it for own, it in usable if f"-{name}-" in f"-{own}-"), None)


def lockable(requirements: Iterable[Requirement]) -> list[str]:
    """The matrix's `torch` list stands for torch."""
    return sorted({str(it) for it in requirements if not it.url and canonicalize_name(it.name) != "torch"})


def _lines(texts: Iterable[str]) -> list[str]:
    """setuptools allows comments and blank lines among requirements, and a file of them may hold pip's options."""
    lines = (line.strip() for text in texts for line in without_comments(text).splitlines())
    return [line for line in lines if line and not line.startswith("-")]


def _valid(texts: Iterable[str]) -> Iterator[Requirement]:
    for line in _lines(texts):
        with suppress(InvalidRequirement):
            yield Requirement(line)


def _parse(texts: Iterable[str]) -> list[Requirement]:
    try:
        return list(map(Requirement, _lines(texts)))
    except InvalidRequirement as error:
        raise BadInput(f"The build files hold a requirement that is not valid: {error}") from None
