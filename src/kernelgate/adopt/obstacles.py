"""Why a test file cannot pass in a gate, which has one NVIDIA GPU, no network and none of the maintainer's files."""

import ast
import re
from collections.abc import Collection
from pathlib import Path

from kernelgate.adopt.suite import Suite

OTHER_VENDORS = {"rocm", "amd", "hip", "ck", "xpu", "hpu", "npu", "mps", "tpu"}
LATER_GPU = re.compile(r"cuda:[1-9]")
OWN_FOLDER = re.compile(r"/(mnt|home|data|datasets|scratch|models|Users)/")
DOWNLOADS = re.compile(r"\b(from_pretrained|load_dataset|hf_hub_download|snapshot_download)\(")
SAVES_OR_FAKES = re.compile(r"save_pretrained|\b[Mm]ock|patch\b")
SEVERAL_PROCESSES = re.compile(r"\bspawn\(|init_process_group|torchrun")
STARTS_RANKS = re.compile(r"spawn\(|start_processes\(|\bProcess\(|torchrun")
WANTS_ARGUMENTS = re.compile(r"""required\s*=\s*True|add_argument\(\s*["']\w|sys\.argv\[""")


def find(suite: Suite, file: Path, missing: Collection[str]) -> str | None:
    """It completes "files, which ...". `missing` are the libraries that the gate will not have."""
    text, words = suite.text(file), set(re.findall(r"[a-z0-9]+", file.stem.lower()))
    constants = " ".join(ast.unparse(it.value) for it in suite.parse(file).body if isinstance(it, ast.Assign))
    if lacking := [it for it, required in suite.libraries(file).items() if required and it in missing]:
        return f"import {min(lacking)} (not declared, or with no wheel)"
    if words & OTHER_VENDORS:
        return "are for another maker's devices"
    if LATER_GPU.search(constants) and "device_count" not in text:
        return "name a second GPU"
    if _needs_a_gpu_for_each_rank(suite, file, missing):
        return "start several processes under NCCL, which needs a GPU for each"
    if OWN_FOLDER.search(constants) and not re.search("exists|is_?dir", text):
        return "read a folder outside the project"
    if DOWNLOADS.search(text) and not SAVES_OR_FAKES.search(text):
        return "download models or data"
    if suite.is_script(file) and any(
        it.search(text) for it in (SEVERAL_PROCESSES, WANTS_ARGUMENTS, LATER_GPU)
    ):
        return "are scripts that need arguments or several GPUs"
    return None


def _needs_a_gpu_for_each_rank(suite: Suite, file: Path, missing: Collection[str]) -> bool:
    """A file that may skip on a GPU is trusted to do so where there is only one."""
    text = suite.text(file)
    starts = "nccl" in text and STARTS_RANKS.search(text)
    return bool(starts) and not any(it.on_gpu for it in suite.skips_of(file, missing))
