"""Compiles the BF16 kernels for CUTE_DSL_ARCH into a folder of cubins, listed in bf16.json. Needs no GPU."""

import json
import os
import sys
import tempfile
from pathlib import Path

# Name: (weight rows, tokens, warps, steps, blocks an SM). The tables in kernelgate/ops/tables choose among them.
KERNELS = {
    "n8_m8_w4": (8, 8, 4, 2, 8),
    "n8_m8_w8": (8, 8, 8, 2, 4),
    "n8_m8_w16": (8, 8, 16, 2, 2),
    "n8_m16_w2": (8, 16, 2, 4, 6),
    "n8_m16_w4": (8, 16, 4, 4, 3),
    "n8_m16_w8": (8, 16, 8, 2, 2),
    "n16_m16_w4": (16, 16, 4, 4, 4),
    "n16_m16_w8": (16, 16, 8, 4, 2),
    "n16_m16_w8_light": (16, 16, 8, 2, 3),
    "n16_m32_w8": (16, 32, 8, 2, 2),
}


def compile_all(folder: Path, scratch: str) -> None:
    # The DSL reads these when it is imported.
    os.environ.update(CUTE_DSL_KEEP="cubin", CUTE_DSL_DUMP_DIR=scratch, CUTE_DSL_CACHE_DIR=scratch)
    from cutlass import BFloat16, Int32, Int64, cute
    from cutlass.cute.runtime import make_fake_stream, make_ptr
    from gemm_sm90_sm100 import Gemm

    pointers = [
        make_ptr(BFloat16, 0, cute.AddressSpace.gmem, assumed_align=align) for align in (16, 16, 2, 2)
    ]
    architecture, kernels = os.environ["CUTE_DSL_ARCH"], {}
    for name, (rows, tokens, warps, steps, blocks) in KERNELS.items():
        gemm = Gemm(rows, tokens, warps, steps, blocks)
        compiled = cute.compile(
            gemm, *pointers, *[Int32(0)] * 5, Int64(0), Int32(0), Int32(0), make_fake_stream()
        )
        (symbol,) = compiled.kernel_info
        (folder / f"bf16_{name}.cubin").write_bytes(compiled.__cubin__)
        kernels[name] = {"symbol": symbol, "rows": rows, "tokens": tokens, "warps": warps}
    manifest = {"architecture": architecture, "kernels": kernels}
    (folder / "bf16.json").write_text(json.dumps(manifest, indent=1))


if __name__ == "__main__":
    output = Path(sys.argv[1])
    output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        compile_all(output, temporary)
