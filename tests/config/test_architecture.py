import pytest

from kernelgate.config.architecture import Architecture, target_name


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *((spelling, "sm70") for spelling in ("sm70", "sm_70", "7.0", "SM_70", "70")),
        *((spelling, "sm100") for spelling in ("sm100", "sm_100", "10.0")),
        ("sm_90a", "sm90a"),
        ("CPU", "cpu"),
    ],
)
def test_spellings(spelling, name):
    assert target_name(spelling) == name


@pytest.mark.parametrize("spelling", ["", "7", "7.", "7.00", "sm_70b", "../x", "a b", "1000"])
def test_what_cannot_name_a_target(spelling):
    with pytest.raises(ValueError, match="cannot name"):
        target_name(spelling)


@pytest.mark.parametrize(
    ("code", "gpu", "as_cubin", "as_ptx"),
    [
        ("sm_80", "8.6", True, True),
        ("sm_86", "8.0", False, False),
        ("sm_80", "9.0", False, True),
        ("sm_70", "7.2", False, True),
        ("sm_87", "8.9", False, True),
        ("sm_90a", "9.0", True, True),
        ("sm_90a", "10.0", False, False),
        ("sm_100a", "10.3", False, False),
        ("sm_100f", "10.3", True, True),
        ("sm_103f", "10.0", False, False),
        ("sm_100f", "12.0", False, False),
        ("sm_100", "12.0", False, True),
    ],
)
def test_compatibility(code, gpu, as_cubin, as_ptx):
    code, gpu = Architecture.parse(code), Architecture.parse(gpu)
    assert (code.cubin_runs_on(gpu), code.ptx_runs_on(gpu)) == (as_cubin, as_ptx)
