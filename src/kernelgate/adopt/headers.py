"""Finds the headers that C++ files need from elsewhere, whatever their macros."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from kernelgate.config.build_files import read_text

OF_CUDA = re.compile(r"cuda(_\w+)?\.h|cublas\w*\.h|(ATen|c10)/cuda/CUDA(Context|Guard|Stream)\.h")
COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
GUARD = re.compile(r"\A\s*#\s*ifndef\s+(\w+)\s*#\s*define\s+\1\b")
DIRECTIVE = re.compile(r"""(?m)^\s*#\s*(?:(if)|(endif)|include\s*[<"]([^>"]+))""")


def always_included(sources: Iterable[Path], own_files: Collection[Path]) -> set[str]:
    """The project's own headers are followed, where a name can mean only one of them."""
    pending, foreign = list(sources), set[str]()
    visited = set(pending)
    while pending:
        file = pending.pop()
        for name in _unconditional_includes(read_text(file)):
            beside = (file.parent / name).resolve()
            own = [beside] if beside.is_file() else [it for it in own_files if str(it).endswith(f"/{name}")]
            if not own:
                foreign.add(name)
            if len(own) == 1 and own[0] not in visited:
                pending += own
                visited |= {*own}
    return foreign


def _unconditional_includes(text: str) -> Iterator[str]:
    depth = 0
    for opens, closes, name in DIRECTIVE.findall(GUARD.sub("", COMMENT.sub("", text))):
        depth += bool(opens) - bool(closes)
        if name and depth <= 0:
            yield name
