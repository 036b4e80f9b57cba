import contextlib
import random
import zipfile

import pytest

from kernelgate.audit import archive, audit
from kernelgate.errors import BadInput


def test_record_mismatches(wheel):
    report = audit(
        wheel(
            {"same": b"1", "changed": b"2", "added": b""},
            recorded={"same": b"1", "changed": b"3", "gone": b""},
        )
    )
    (finding,) = report.findings
    assert finding.level == "error"
    assert finding.message.endswith(
        "added is not listed; changed differs from its hash or size; gone is listed but absent"
    )


@pytest.mark.parametrize("name", ["../evil", "/etc/evil", "a/../../evil", "a\\..\\..\\evil", "C:evil"])
def test_a_path_that_leaves_the_folder(wheel, name):
    with pytest.raises(BadInput, match="leaves its folder"):
        audit(wheel({name: b""}))


def test_a_name_that_is_there_twice(wheel):
    path = wheel({"a": b"1"})
    with zipfile.ZipFile(path, "a") as zipped, pytest.warns(UserWarning, match="Duplicate"):
        zipped.writestr("a", b"2")
    with pytest.raises(BadInput, match="twice"):
        audit(path)


def test_a_bomb_is_refused_before_it_is_unpacked(wheel):
    path = wheel({"a": b""})
    with (
        zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped,
        zipped.open("b", "w") as member,
    ):
        for _ in range(257):
            member.write(bytes(1 << 20))
    with pytest.raises(BadInput, match="past the limit of 256 MiB"):
        audit(path)


def test_too_many_files(wheel, monkeypatch):
    monkeypatch.setattr(archive, "MAX_FILES", 3)
    with pytest.raises(BadInput, match="past the limit of 3"):
        audit(wheel({"a": b"", "b": b""}))


def test_files_that_are_not_wheels(tmp_path, wheel):
    (tmp_path / "empty.whl").touch()
    (tmp_path / "page.whl").write_text("<html>404</html>")
    with zipfile.ZipFile(tmp_path / "a-1-py3-none-any.whl", "w") as zipped:
        zipped.writestr("a", "")
    for name in ("empty.whl", "page.whl", "a-1-py3-none-any.whl", "absent.whl", "."):
        with pytest.raises(BadInput, match=r"not a (wheel|file)"):
            audit(tmp_path / name)


@pytest.mark.parametrize("name", ["mixed.so", "family.fatbin", "hopper.cubin", "wheel"])
def test_a_truncated_file(compiled, wheel, tmp_path, name):
    whole = wheel({"m.so": (compiled / "mixed.so").read_bytes()}) if name == "wheel" else compiled / name
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[: whole.stat().st_size // 2])
    with pytest.raises(BadInput, match="damaged"):
        audit(tmp_path / whole.name)


@pytest.mark.parametrize("name", ["mixed.so", "hopper.cubin", "wheel"])
def test_damage_anywhere_gives_a_report_or_a_refusal(compiled, wheel, tmp_path, name):
    whole = wheel({"m.so": (compiled / "new_abi.so").read_bytes()}) if name == "wheel" else compiled / name
    original, chance, refused = whole.read_bytes(), random.Random(0), 40
    for _ in range(40):
        data = bytearray(original)
        for _ in range(12):  # the headers are at the two ends
            data[chance.randrange(-1500, 1000)] = chance.randrange(256)
        (tmp_path / whole.name).write_bytes(data)
        with contextlib.suppress(BadInput):
            audit(tmp_path / whole.name)
            refused -= 1
    assert refused


@pytest.mark.parametrize(
    "row", ["a", "a,,", "a,md5=xMpCOKC5I4INzFCab3WEmw,1", "a,nonsense=1,1", "a,sha256=x,one"]
)
def test_a_row_of_record_that_proves_nothing(tmp_path, row):
    with zipfile.ZipFile(tmp_path / "a-1-py3-none-any.whl", "w") as zipped:
        zipped.writestr("a", "1")
        zipped.writestr("a-1.dist-info/WHEEL", "")
        empty = "sha256=47DEQpj8HBSa-_TImW-5JCeuQeRkm5NMpJWZG3hSuFU"
        zipped.writestr("a-1.dist-info/RECORD", f"a-1.dist-info/WHEEL,{empty},0\r\n\r\n{row}\r\n")
    (finding,) = audit(tmp_path / "a-1-py3-none-any.whl").findings
    assert (finding.level, "WHEEL" in finding.message) == ("error", False)
