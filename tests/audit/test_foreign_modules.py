"""The tags of wheels for Windows and macOS."""

import struct

import pytest

from kernelgate.audit import audit

X86_64, ARM64 = 0x1000007, 0x100000C


def pe(machine):
    return b"MZ".ljust(60, b"\0") + b"\x80\0\0\0".ljust(68, b"\0") + b"PE\0\0" + struct.pack("<H", machine)


WINDOWS = {"demo/_C.cp311-win_amd64.pyd": pe(0x8664)}
INTEL_MAC = {"demo/_C.cpython-311-darwin.so": struct.pack("<II", 0xFEEDFACF, X86_64)}
BOTH_MACS = {"demo/_C.abi3.so": struct.pack(">III16xI16x", 0xCAFEBABE, 2, X86_64, ARM64)}


@pytest.mark.parametrize(
    ("files", "tags", "error"),
    [
        (WINDOWS, "cp311-cp311-win_amd64", None),
        (WINDOWS, "cp311-cp311-win_arm64", "says win_arm64, but its modules are for win_amd64"),
        (WINDOWS, "cp311-cp311-win_amd64 (1)", "no system has the tag 'win_amd64 (1)'"),
        (WINDOWS, "cp312-cp312-win_amd64", "says cp312, but its modules are built for cp311"),
        (WINDOWS, "cp311-abi3-win_amd64", "says abi3, but its modules are built for cp311"),
        (WINDOWS | {"demo/_C.cp312-win32.pyd": pe(0x14C)}, "cp312-cp312-win32", None),
        (WINDOWS | {"demo/_any.pyd": pe(0x8664)}, "cp311-abi3-win_amd64", None),
        (WINDOWS, "py3-none-any", None),
        ({"demo/tool.exe": pe(0x14C)}, "cp311-cp311-win_amd64", None),
        (INTEL_MAC, "cp311-cp311-macosx_10_9_x86_64", None),
        (INTEL_MAC, "cp311-cp311-macosx_11_0_arm64", "its modules are for macosx_x86_64"),
        (INTEL_MAC, "cp311-cp311-macosx_11_0_universal2", "its modules are for macosx_x86_64"),
        (INTEL_MAC, "cp311-cp311-manylinux_2_28_x86_64", "its modules are for macosx_x86_64"),
        ({"demo/_C.so": pe(0x8664)}, "cp311-abi3-macosx_11_0_arm64", "its modules are for win_amd64"),
        ({"demo/_C.pyd": BOTH_MACS["demo/_C.abi3.so"]}, "cp311-abi3-win_amd64", "are for macosx_arm64"),
        (WINDOWS | {"demo/lib.so": pe(0x8664)}, "cp311-cp311-win_amd64", None),
        (WINDOWS | {"demo/lib.so": pe(0x8664)}, "cp312-cp312-win_amd64", "are built for cp311"),
        (WINDOWS | {"demo/lib.so": pe(0xAA64)}, "cp311-cp311-win_arm64", "are for win_amd64"),
        (
            INTEL_MAC | {"demo/_C.pyd": BOTH_MACS["demo/_C.abi3.so"]},
            "cp311-cp311-macosx_11_0_arm64",
            "x86_64",
        ),
        (BOTH_MACS, "cp311-abi3-macosx_11_0_universal2", None),
    ],
)
def test_a_tag_needs_a_module_that_fits_it(wheel, files, tags, error):
    report = audit(wheel(files, f"demo-1.0-{tags}.whl"))
    errors = [it.message for it in report.findings if it.level == "error"]
    assert [error in it for it in errors] == ([True] if error else [])
