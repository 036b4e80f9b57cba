"""Finds the absolute source paths that `__FILE__`, `assert` and line tables leave in compiled code."""

import re

SOURCE_SUFFIX = rb"\.(?:cuh?|[ch]pp|cxx|cc|inl|[ch])"
SOURCE_PATH = re.compile(
    rb"/(?:"
    rb"(?<![^\0]/)[^\0-\x1f/%]{1,80}/[^\0-\x1f%]{1,400}"
    + SOURCE_SUFFIX
    + rb"(?=\0)"  # a whole string, spaces too
    rb"|(?<![\w./+-]/)[\w.+-]{1,80}(?:/[\w.+-]{1,80}){1,24}" + SOURCE_SUFFIX + rb"\b"  # or within a message
    rb")"
)
LINE_TABLE_FOLDER = re.compile(rb"/(?<![^\0\x01]/)[\w.+-][^\0-\x1f]{2,400}(?=\0)")


def source_paths(data: bytes) -> set[str]:
    return {path.decode(errors="replace") for path in SOURCE_PATH.findall(data)}


def line_table_folders(data: bytes) -> set[str]:
    """A line table keeps folders apart from file names, just after its header."""
    return {path.decode(errors="replace") for path in LINE_TABLE_FOLDER.findall(data) if path.count(b"/") > 1}
