"""What a package's build files say in so many words."""

import ast
import configparser
import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from kernelgate.errors import BadInput

BUILD_COMMAND = re.compile(r"(?i)build|egg_info")
WRITES = re.compile(
    r"open\(.*'[wax]b?\+?'|\.write_(text|bytes)\(|shutil\.(copy|move)|makedirs\(|mkdir\(|symlink"
)


@dataclass(frozen=True)
class BuildFiles:
    folder: Path

    @cached_property
    def setup(self) -> str:
        return read_text(self.folder / "setup.py")

    @cached_property
    def cmake(self) -> str:
        files = [self.folder / "CMakeLists.txt", *sorted(self.folder.glob("cmake/*.cmake"))]
        return without_comments("\n".join(map(read_text, files)))

    @cached_property
    def text(self) -> str:
        """Of all but CMake's, which many a project keeps for another purpose than its wheel."""
        return without_comments("\n".join([self.setup, read_text(self.folder / "pyproject.toml")]))

    @cached_property
    def pyproject(self) -> dict[str, Any]:
        try:
            return tomllib.loads(read_text(self.folder / "pyproject.toml"))
        except tomllib.TOMLDecodeError as error:
            raise BadInput(
                f"{self.folder / 'pyproject.toml'} is not valid TOML: {error}. Mend it first."
            ) from None

    def table(self, *keys: str) -> dict[str, Any]:
        """Of pyproject.toml."""
        found = self.pyproject
        for key in keys:
            found = found.get(key, {})
        return found

    def stated(self, key: str) -> str:
        """The package's `name` or `version`. Empty if it is computed, or if this Python cannot read the files."""
        try:
            return str(self.table("project").get(key) or "".join(self.arguments.get(key, ())))
        except BadInput:
            return ""

    @cached_property
    def _nodes(self) -> list[ast.AST]:
        try:
            return list(ast.walk(ast.parse(self.setup)))
        except SyntaxError as error:
            raise BadInput(f"setup.py:{error.lineno}: {error.msg}. Mend it first.") from None

    @property
    def writes_in_a_command(self) -> bool:
        """A build command of its own writes files, and no dry run shows where."""
        classes = (it for it in self._nodes if isinstance(it, ast.ClassDef))
        commands = (it for it in classes if any(BUILD_COMMAND.search(ast.unparse(base)) for base in it.bases))
        return any(WRITES.search(ast.unparse(it)) for it in commands)

    @cached_property
    def arguments(self) -> dict[str, list[str]]:
        """Those of setup() that are literals or names for literals, and setup.cfg's. Each is a flat list."""
        nodes = self._nodes
        named = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
        calls = [
            n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).split(".")[-1] == "setup"
        ]
        arguments = self._from_setup_cfg()
        for keyword in (keyword for call in calls for keyword in call.keywords):
            try:
                value = ast.literal_eval(named.get(ast.unparse(keyword.value), keyword.value))
            except (ValueError, TypeError):
                continue
            arguments[keyword.arg or ""] = flatten(value)
        return arguments

    def _from_setup_cfg(self) -> dict[str, list[str]]:
        sections = read_ini(self.folder / "setup.cfg")
        found = {
            key: [value]
            for key, value in (sections.get("metadata", {}) | sections.get("options", {})).items()
        }
        found["extras_require"] = list(sections.get("options.extras_require", {}).values())
        for key in ("install_requires", "setup_requires"):
            if found.get(key) and found[key][0].startswith("file:"):
                found[key] = self.read_all(found[key][0].removeprefix("file:").split(","))
        return found

    def read_all(self, names: Iterable[str]) -> list[str]:
        return [read_text(self.folder / name.strip()) for name in names]


def read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", errors="replace") if path.is_file() else ""


def read_ini(path: Path) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(read_text(path), path.name)
    except configparser.Error as error:
        raise BadInput(f"{path.name} is not valid: {error}. Mend it first.") from None
    return {name: dict(parser[name]) for name in parser.sections()}


def without_comments(text: str) -> str:
    return re.sub(r"(?m)(^|\s)#.*", "", text)


def flatten(value: Any) -> list[str]:
    """The texts in nested lists and in the values of tables."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return [text for part in value for text in flatten(part)]
    return [value] if isinstance(value, str) else []
