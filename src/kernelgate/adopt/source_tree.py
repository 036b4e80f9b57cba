"""A package's own source files, and what its Python files import."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import resolve_name
from pathlib import Path

from kernelgate.adopt.location import is_package
from kernelgate.config.build_files import BuildFiles, read_text

TEST_FOLDERS = ("test", "tests", "testing", "unittests", "unit_tests")
NOT_SHIPPED = {
    *("3rdparty", "third_party", "thirdparty", "extern", "external", "vendor", "node_modules", "venv"),
    *("bench", "benchmark", "benchmarks", "demo", "doc", "docs", "example", "examples", "scripts", "tools"),
}
OUTPUTS = ("build", "ci", "dist", "evidence", "releases")
IMPORT_ROOTS = (".", "src", "python", "lib")
# Parts of torch that import a library which torch does not require.
UNDECLARED = {
    "torch.testing._internal": "expecttest",
    "torch.testing._internal.hypothesis_utils": "hypothesis",
    "torch._dynamo.test_case": "expecttest",
    "torch._inductor.test_case": "expecttest",
}


@dataclass(frozen=True)
class Import:
    module: str
    required: bool  # the file cannot be imported without it

    @property
    def top(self) -> str:
        return self.module.partition(".")[0]

    @property
    def libraries(self) -> list[str]:
        return [
            self.top,
            *(it for part, it in UNDECLARED.items() if f"{self.module}.".startswith(f"{part}.")),
        ]


@dataclass(frozen=True)
class SourceTree:
    folder: Path
    also: Path | None = None  # a package within it, whose modules are the project's own too
    _parsed: dict[Path, ast.Module] = field(default_factory=dict)
    _imports: dict[Path, list[Import]] = field(default_factory=dict)
    _found: dict[tuple[Path, str], list[Path] | None] = field(default_factory=dict)

    @cached_property
    def _walked(self) -> tuple[list[Path], list[Path]]:
        files, inner = [], []

        def is_ours(folder: Path) -> bool:
            if folder.name.startswith(".") or (folder / ".git").exists() or (folder / "pyvenv.cfg").exists():
                return False
            if (folder.parent / "__init__.py").is_file() and folder.parent != self.folder:
                return True
            if folder.name.lower() in NOT_SHIPPED or (
                folder.parent == self.folder and folder.name in OUTPUTS
            ):
                return False
            if is_inner := is_package(folder):
                inner.append(folder)
            return not is_inner

        for parent, folders, names in os.walk(self.folder):
            folders[:] = [name for name in folders if is_ours(Path(parent, name))]
            files += [Path(parent, name) for name in names]
        return sorted(files), sorted(inner)

    @property
    def files(self) -> list[Path]:
        """Without other people's code, examples, and the packages that lie within this one."""
        return self._walked[0]

    @property
    def inner_packages(self) -> list[Path]:
        """The folders within it that have build files of their own."""
        return self._walked[1]

    @cached_property
    def import_roots(self) -> list[Path]:
        """The usual ones. If those hold no package, also the folders that the build files name, as in `package_dir`."""
        usual = [self.folder / name for name in IMPORT_ROOTS]
        if self._packages_in(usual):
            return usual
        text = BuildFiles(self.folder).text + read_text(self.folder / "setup.cfg")
        named = (Path(it) for it in sorted(set(re.findall(r"[\w./-]+", text))))
        folders = dict.fromkeys(self.folder / it for it in named if set(it.parts).isdisjoint(TEST_FOLDERS))
        holders = {file.parents[1] for file in self.files if file.name == "__init__.py"}
        return [*usual, *(it for it in folders if it in holders and not (it / "__init__.py").is_file())]

    @cached_property
    def packages(self) -> list[Path]:
        """The folders that can be imported by name."""
        return self._packages_in(self.import_roots)

    def _packages_in(self, roots: list[Path]) -> list[Path]:
        folders = (file.parent for file in self.files if file.name == "__init__.py")
        return [
            it
            for it in folders
            if it.parent in roots
            and it not in roots
            and it.name not in TEST_FOLDERS
            and it.name.isidentifier()
        ]

    def shipped(self, *suffixes: str) -> list[Path]:
        """The files with these suffixes that lie in an importable folder."""
        found = (file for file in self.files if file.suffix in suffixes)
        return [file for file in found if any(map(file.is_relative_to, self.packages))]

    def parse(self, file: Path) -> ast.Module:
        """A file that Python refuses counts as empty. Whatever runs it will say why."""
        if file not in self._parsed:
            try:
                with warnings.catch_warnings(action="ignore"):
                    self._parsed[file] = ast.parse(read_text(file))
            except (SyntaxError, ValueError):
                self._parsed[file] = ast.Module([], [])
        return self._parsed[file]

    def imports(self, file: Path) -> list[Import]:
        if file not in self._imports:
            self._imports[file] = list(_imports(self.parse(file).body, required=True))
        return self._imports[file]

    def full_names(self, file: Path) -> Iterator[str]:
        """Of what a file of a package imports."""
        root = next(it.parent for it in self.packages if file.is_relative_to(it))
        package = ".".join(file.relative_to(root).parts[:-1])
        for it in self.imports(file):
            with suppress(ImportError):  # it reaches above the package
                yield resolve_name(it.module, package)

    def own_imports(self, file: Path) -> Iterator[tuple[ast.alias, ast.Module]]:
        """Each name that a file takes from one of the project's modules, with that module."""
        for node in self.parse(file).body:
            if isinstance(node, ast.ImportFrom) and node.module:
                for origin in (self._own_files(file, "." * node.level + node.module) or [])[-1:]:
                    yield from ((alias, self.parse(origin)) for alias in node.names)

    def libraries(self, files: Iterable[Path]) -> dict[str, bool]:
        """What these files import from elsewhere, each with whether they cannot be imported without it.

        The project's own modules are followed, as far as they are required and for what they require.
        """
        return self._follow(files)[0]

    def reached_from(self, file: Path) -> set[Path]:
        """The project's own files that importing this one runs, itself included."""
        return self._follow([file])[1]

    def _follow(self, files: Iterable[Path]) -> tuple[dict[str, bool], set[Path]]:
        found, first = dict[str, bool](), list(files)
        pending, visited = [*first], set(first)
        while pending:
            file = pending.pop()
            for it in self.imports(file):
                if it.top in sys.stdlib_module_names or not (it.required or file in first):
                    continue
                if (key := (file.parent, it.module)) not in self._found:
                    self._found[key] = self._own_files(file, it.module)
                if (own := self._found[key]) is None:
                    found |= {name: found.get(name, False) or it.required for name in it.libraries}
                elif it.required:
                    pending += set(own) - visited
                    visited |= set(own)
        return found, visited

    def _own_files(self, importer: Path, module: str) -> list[Path] | None:
        """Those that importing the module runs. None if it is not the project's."""
        parts, level = module.lstrip(".").split("."), len(module) - len(module.lstrip("."))
        above = [it for it in importer.parents if it.is_relative_to(self.folder)]
        # pytest puts a test's own folders on the path, unless they are packages.
        roots = [it for it in above if not (it / "__init__.py").is_file()]
        roots += [*self.import_roots, *self._also_roots]
        roots = list(importer.parents)[level - 1 : level] if level else roots
        for root in roots:
            if level or (root / f"{parts[0]}.py").is_file() or self._has_python(root / parts[0]):
                paths = [root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
                files = (file for it in paths for file in (it / "__init__.py", it.with_name(f"{it.name}.py")))
                return [file for file in files if file.is_file()]
        return [] if level else None

    @cached_property
    def _also_roots(self) -> list[Path]:
        return SourceTree(self.also).import_roots if self.also else []

    @staticmethod
    def _has_python(folder: Path) -> bool:
        return folder.is_dir() and any(folder.rglob("*.py"))


def _imports(nodes: Iterable[ast.AST], required: bool) -> Iterator[Import]:
    for node in nodes:
        match node:
            case ast.Import(names=names):
                yield from (Import(alias.name, required) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                start = "." * level + (f"{module}." if module else "")
                yield from (Import(start + alias.name, required) for alias in names)
            case ast.Expr(value=call) | ast.Assign(value=call) if name := optional_module(call):
                yield Import(name, required=False)
                required = False  # what follows is skipped with it
            case ast.stmt() | ast.ExceptHandler() | ast.match_case():
                yield from _imports(ast.iter_child_nodes(node), required=False)


def optional_module(node: ast.AST) -> str | None:
    """The module that a call of `pytest.importorskip` names."""
    match node:
        case ast.Call(func=ast.Attribute(attr="importorskip"), args=[ast.Constant(value=str(name)), *_]):
            return name
    return None
