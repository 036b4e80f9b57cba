import zipfile

import pytest

from kernelgate.evidence.code import code_files, code_of, holds

WHEEL = {
    "toy/__init__.py": '__version__ = "1.0"\nSCALE = 2\n',
    "toy/_version.py": "__version__ = version = '1.0'\n__commit_id__ = commit_id = 'g1234567'\n",
    "toy/__about__.py": 'JSON = """{\n "full-revisionid": "1234567",\n}"""\n',
    "single.py": '__version__ = "1.0"\n',
    "toy/unused.py": "",
    "toy/native.so": "machine code",
    "toy/table.json": "{}",
    "toy/README.md": "one",
    "toy-1.0.dist-info/METADATA": "one",
    "toy-1.0.dist-info/entry_points.txt": "",
}
IMPORTED = ["toy", "toy._version", "toy.__about__", "single"]


def files(folder, changes):
    with zipfile.ZipFile(folder / "toy.whl", "w") as wheel:
        for name, text in (WHEEL | changes).items():
            wheel.writestr(name, text)
    return code_files(folder)


@pytest.mark.parametrize(
    ("name", "text", "same"),
    [
        ("toy/README.md", "two", True),
        ("toy-1.0.dist-info/METADATA", "two", True),
        ("toy/__init__.py", '__version__ = "1.0.1"\nSCALE = 2\n', True),
        (
            "toy/_version.py",
            "__version__ = version = '1.1.dev3'\n__commit_id__ = commit_id = 'gabcdef0'\n",
            True,
        ),
        ("toy/__about__.py", 'JSON = """{\n "full-revisionid": "abcdef0",\n}"""\n', True),
        ("single.py", '__version__ = "1.1"\n', True),
        ("toy/LICENSE-CUTLASS.txt", "terms", True),
        ("toy/unused.py", "import os", True),
        ("toy/new.py", "import os", True),
        ("toy/__init__.py", '__version__ = "1.0"\nSCALE = 3\n', False),
        ("toy/native.so", "other code", False),
        ("toy/table.json", "[]", False),
        ("toy/forgotten.json", "[]", False),
        ("toy-1.0.dist-info/entry_points.txt", "[toy.plugins]", False),
    ],
)
def test_which_changes_make_other_code(tmp_path, name, text, same):
    code = code_of(files(tmp_path, {}), IMPORTED)
    assert holds(files(tmp_path, {name: text}), code) == same


def test_where_the_imports_are_unknown_every_module_counts(tmp_path):
    code = code_of(files(tmp_path, {}), None)
    assert not holds(files(tmp_path, {"toy/unused.py": "import os"}), code)


def test_adding_the_module_whose_import_failed_makes_other_code(tmp_path):
    code = code_of(files(tmp_path, {}), [*IMPORTED, "toy.forgotten"])
    assert not holds(files(tmp_path, {"toy/forgotten.py": ""}), code)
