"""Finds a project's tests, and what they need."""

import ast
import re
import shlex
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from kernelgate.adopt import skips
from kernelgate.adopt.pytest_options import names_a_gpu, without_reports
from kernelgate.adopt.source_tree import TEST_FOLDERS, SourceTree
from kernelgate.config.build_files import BuildFiles, flatten, read_ini, read_text, without_comments

# Distribution -> its name for -p, and what shows that a suite uses it.
PLUGINS = {
    "pytest-asyncio": ("asyncio", r"asyncio_mode|mark\.asyncio|pytest_asyncio"),
    "pytest-benchmark": ("benchmark", r"def test\w*\([^)]*\bbenchmark[,)]|--benchmark-"),
    "pytest-check": ("check", r"pytest_check|def test\w*\([^)]*\bcheck[,)]"),
    "pytest-cov": ("pytest_cov", r"(?m)mark\.no_cover|^required_plugins=.*pytest-cov"),
    "pytest-env": ("env", r"(?m)^env=|tool\.pytest_env"),
    "pytest-mock": ("pytest_mock", r"\bmocker\."),
    "pytest-repeat": ("repeat", r"mark\.repeat"),
    "pytest-rerunfailures": ("rerunfailures", r"mark\.flaky|--reruns"),
    "pytest-timeout": ("timeout", r"(?m)mark\.timeout|^timeout=|^addopts=.*--timeout"),
    "pytest-xdist": ("xdist", r"(?m)^addopts=(.* )?(-n|--numprocesses|--dist)|\bworker_id[,)]|xdist_group"),
}
USES_A_PLUGIN = r"(?m)(^addopts=.*--|^required_plugins=.*pytest[-_]|mark\.){}\b"
USUAL_NAMES = ("test_*.py", "*_test.py")
OTHER_NAMES = ("test.py", "tests.py", "tests_*.py", "*_tests.py")
RUNS_ITSELF = re.compile(r"(?m)^if __name__ ==")
USES_A_RUNNER = re.compile(r"pytest|unittest|TestCase|hypothesis")
PYTESTS_FIXTURES = re.compile(
    r"tmp_?(path|dir)\w*|monkeypatch|cap(sys|fd|log)\w*|request|recwarn|record_\w+|benchmark"
)


@dataclass(frozen=True)
class Suite:
    root: Path  # of the repository
    tree: SourceTree

    @cached_property
    def home(self) -> SourceTree:
        """The tests of a package in a subfolder may lie beside that folder."""
        if self.tree.folder == self.root:
            return self.tree
        beside = SourceTree(self.root, also=self.tree.folder)
        for patterns, tree in product(((), OTHER_NAMES), (self.tree, beside)):
            if any(_is_test(it, patterns) for it in tree.files):
                return tree
        return beside

    @cached_property
    def settings(self) -> dict[str, list[str]]:
        """pytest's own."""
        folder = self.home.folder
        pyproject = BuildFiles(folder).table("tool", "pytest")
        tables: list[dict[str, Any] | None] = [
            read_ini(folder / "pytest.ini").get("pytest"),
            pyproject.get("ini_options", pyproject),
            read_ini(folder / "tox.ini").get("pytest"),
            read_ini(folder / "setup.cfg").get("tool:pytest"),
        ]
        table = next(filter(None, tables), {})
        return {key: _words(it) if isinstance(it, str) else flatten(it) for key, it in table.items()}

    @cached_property
    def _candidates(self) -> list[Path]:
        patterns = self.settings.get("python_files", ())
        return [it for it in self.home.files if _is_test(it, patterns)]

    @cached_property
    def _otherwise_named(self) -> list[Path]:
        """Those that pytest would not find by itself. A project's own `python_files` has the last word."""
        files = [] if self._candidates and "python_files" in self.settings else self.home.files
        found = (it for it in files if _is_test(it, OTHER_NAMES) and not self.is_script(it))
        return [it for it in found if it not in self._candidates]

    @cached_property
    def paths(self) -> list[Path]:
        """Those of its usual run, and the folders of GPU tests that this does not reach."""
        usual, folder = self._usual_paths, self.home.folder
        beyond = (it for it in self._candidates if not any(map(it.is_relative_to, usual)))
        folders = {it.parent.relative_to(folder) for it in beyond}
        for_gpu = [folder / it for it in folders if names_a_gpu(str(it)) and "test" in str(it).lower()]
        return [*usual, *sorted(it for it in for_gpu if not any(other in it.parents for other in for_gpu))]

    @cached_property
    def _usual_paths(self) -> list[Path]:
        """pytest's `testpaths`, or else the folders that are named for tests, or else the files themselves."""
        folder = self.home.folder
        patterns = [it.rstrip("/") for it in self.settings.get("testpaths", ()) if it.strip("./")]
        named = [path for it in patterns if not it.startswith("/") for path in sorted(folder.glob(it))]
        if named := [it for it in named if any(file.is_relative_to(it) for file in self._candidates)]:
            return named
        found = set()
        for file in self._candidates:
            above = [it for it in file.parents if it.name.lower() in TEST_FOLDERS and folder in it.parents]
            found |= set(above[-1:])
        main = {it for it in found if it.parent == folder or any(map(it.is_relative_to, self.tree.packages))}
        return sorted(main or found) or self._candidates or self._otherwise_named

    @cached_property
    def _usually_ignored(self) -> list[Path]:
        """By the project's `addopts`, or in `make test`."""
        makefile = read_text(self.home.folder / "Makefile")
        recipe = " ".join(re.findall(r"(?m)^tests?:.*\n((?:\t.*\n?)+)", makefile))
        options = " ".join([*self.settings.get("addopts", ()), recipe])
        paths = (self.home.folder / it for it in re.findall(r"--ignore[= ]([\w./-]+)", options))
        return [it for it in paths if it.exists() and any(map(it.is_relative_to, self.paths))]

    @cached_property
    def only_on_gpu(self) -> list[Path]:
        """What the usual run leaves out for needing a GPU."""
        ignored = (it for it in self._usually_ignored if names_a_gpu(str(it.relative_to(self.home.folder))))
        return [*ignored, *(it for it in self.paths if it not in self._usual_paths)]

    @cached_property
    def ignored(self) -> list[Path]:
        """What it leaves out for another reason."""
        return [it for it in self._usually_ignored if it not in self.only_on_gpu]

    @cached_property
    def files(self) -> list[Path]:
        found = sorted([*self._candidates, *self._otherwise_named])
        wanted = (it for it in found if any(map(it.is_relative_to, self.paths)))
        return [it for it in wanted if not any(map(it.is_relative_to, self.ignored))]

    @property
    def unreached(self) -> list[Path]:
        """The project's other test files."""
        return [it for it in self._candidates if it not in self.files]

    @property
    def unusual_names(self) -> list[str]:
        """Of the files that pytest must be told to look for in the folders."""
        found = (it for it in self._otherwise_named if it in self.files and it not in self.paths)
        return sorted({it.name for it in found})

    def import_mode(self, files: Collection[Path]) -> str | None:
        """A gate looks last in the tests' folders, so Python's own module `test` would hide a test.py."""
        if not any(it.name == "test.py" and not (it.parent / "__init__.py").is_file() for it in files):
            return None
        loaded = {*files, *(it for file in files for it in self._conftests(file))}
        searched = {next(it for it in file.parents if not (it / "__init__.py").is_file()) for file in loaded}
        hides_the_wheel = not searched.isdisjoint(self.tree.import_roots)
        return "importlib" if hides_the_wheel else "prepend"

    @property
    def programs(self) -> list[Path]:
        """Those of the test folders that are named as tests, and have a main block in place of test functions."""
        named = (
            it for it in self.home.files if fnmatch(it.name, "test*.py") and it.parent.name in TEST_FOLDERS
        )
        return [it for it in named if not _is_test(it, ["*"]) and RUNS_ITSELF.search(self.text(it))]

    def libraries(self, file: Path) -> dict[str, bool]:
        """That a test file imports, each with whether it cannot be collected without it."""
        return self.home.libraries([file, *self._conftests(file)])

    def skips_of(self, file: Path, missing: Collection[str]) -> list[skips.Skip]:
        return skips.find(self.parse(file), missing, self.home.own_imports(file))

    def plugins(self, declared: Iterable[str]) -> dict[str, str]:
        """The distributions that the suite uses, each with its likely name for -p. A gate loads no other.

        Beside the common ones, pytest-NAME counts if it is `declared`, and the settings or a mark have that name.
        """
        conftests = {it for file in self.files for it in self._conftests(file)}
        settings = self.settings | {"addopts": without_reports(self.settings.get("addopts", ()))}
        lines = [f"{key}={' '.join(words)}" for key, words in settings.items()]
        text = "\n".join([*lines, *map(self.text, [*self.files, *conftests])])
        text += "\n" + re.sub(r"(?m)^addopts=.*", "", BuildFiles(self.home.folder).text)
        words = (it[7:] for it in map(canonicalize_name, declared) if it.startswith("pytest-"))
        known = {
            f"pytest-{it}": (it, USES_A_PLUGIN.format(it.replace("-", "[-_]"))) for it in words
        } | PLUGINS
        return {
            name: entry
            for name, (entry, sign) in sorted(known.items())
            if self.files and re.search(sign, text)
        }

    def is_script(self, file: Path) -> bool:
        """Its tests take arguments that only its own main block gives them, so pytest cannot call them."""
        texts = map(self.text, [file, *self._conftests(file)])
        if not RUNS_ITSELF.search(self.text(file)) or any(map(USES_A_RUNNER.search, texts)):
            return False
        functions = (it for it in self.parse(file).body if isinstance(it, ast.FunctionDef))
        for test in (it for it in functions if it.name.startswith("test")):
            required = test.args.args[: len(test.args.args) - len(test.args.defaults)]
            if not all(PYTESTS_FIXTURES.fullmatch(it.arg) for it in required):
                return True
        return False

    def parse(self, file: Path) -> ast.Module:
        return self.home.parse(file)

    def text(self, file: Path) -> str:
        return without_comments(read_text(file))

    def is_module_of_package(self, file: Path) -> bool:
        in_package = any(map(file.is_relative_to, self.tree.packages))
        return in_package and (file.parent / "__init__.py").is_file()

    def _conftests(self, file: Path) -> list[Path]:
        folders = (it for it in file.parents if it.is_relative_to(self.home.folder))
        return [it / "conftest.py" for it in folders if (it / "conftest.py").is_file()]

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def _is_test(file: Path, patterns: Collection[str] = ()) -> bool:
    named = any(fnmatch(file.name, it) for it in patterns or USUAL_NAMES)
    return named and bool(re.search(r"(?m)^\s*((async )?def test|class \w*Test)", read_text(file)))


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        return text.split()
