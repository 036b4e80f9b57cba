"""The releases of torch that a project's code rules out, although its requirements allow them."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet

from kernelgate.adopt.source_tree import SourceTree
from kernelgate.config.build_files import BuildFiles, read_text, without_comments

NEEDS_CPP20 = "2.15"
# What torch no longer has -> the first release without it. Releases after 2.16 may have removed more.
REMOVED = {"torch.jit.script": "2.16"}
COMPILES_AT_RUN_TIME = re.compile(r"(?s)cpp_extension.*\bload(_inline)?\(")


@dataclass(frozen=True)
class Limit:
    before: str  # the first release that is ruled out
    reason: str

    @property
    def specifier(self) -> str:
        return f"<{self.before}"

    def narrows(self, required: SpecifierSet) -> bool:
        return self.before in required

    @property
    def note(self) -> str:
        return f"torch is held to {self.specifier}, because {self.reason}."


FOR_VOLTA = Limit(
    "2.11", "the project is only for GPUs that later releases on the default index do not serve"
)


def find(files: BuildFiles, tree: SourceTree, flags: str = "", root: Path | None = None) -> Iterator[Limit]:
    """`flags` are the compilers', if a dry run has shown them. Files are named from `root`, or else the package."""

    def named(file: Path) -> str:
        return file.relative_to(root or tree.folder).as_posix()

    if "cpp_extension" in files.text:
        yield from _for_the_standard(named(files.folder / "setup.py"), flags or files.text)
    else:
        for file in tree.shipped(".py"):
            if COMPILES_AT_RUN_TIME.search(text := without_comments(read_text(file))):
                yield from _for_the_standard(named(file), text)
    for name, since in REMOVED.items():
        owner, _, attribute = name.rpartition(".")
        for file in (it for it in tree.files if it.suffix == ".py"):
            if name not in (text := read_text(file)) or re.search(rf"attr\({owner}, .{attribute}", text):
                continue
            if any(
                isinstance(it, ast.Attribute) and ast.unparse(it) == name for it in ast.walk(tree.parse(file))
            ):
                yield Limit(since, f"{named(file)} uses {name}, which later releases lack")
                break


def _for_the_standard(name: str, flags: str) -> Iterator[Limit]:
    older = re.search(r"-std=(c|gnu)\+\+1[47]", flags)
    if older and not re.search(r"\+\+(20|2a|23|\{)", flags):
        yield Limit(NEEDS_CPP20, f"{name} passes {older[0]}, and later releases need C++20")
