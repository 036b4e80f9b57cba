"""Runs one gate's code for on_a_gpu.py: python inside.py FUNCTION KERNEL SITE"""

import sys
from importlib import import_module
from pathlib import Path

import torch

from kernelgate.gates.child.checks import with_checks
from kernelgate.gates.child.job import Job
from kernelgate.gates.kinds.hunt import gate as hunt_gate
from kernelgate.gates.kinds.screen import gate as screen_gate
from kernelgate.gates.kinds.screen.results import check_results
from kernelgate.gates.probes.table import COSTLY_PROBES
from kernelgate.gates.screen import Case, Size


def _run(module, site, **settings):
    places = {"root": Path.cwd(), "site": site, "work": Path.cwd()}
    gpus = {"target": "sm90", "device": "cuda", "other_gpus": ["8.6"]}
    job = Job(name="only", gate=settings, engine="host", **places, **gpus)
    return module.run(job, job.gate)


def cases(device, kernel: str, sized: bool):
    def inputs(rows=24):
        return (torch.randn(rows, 40, device=device),)

    yield Case(
        name="a",
        inputs=inputs,
        sizes={"rows": Size(24, least=0)} if sized else {},
        candidate=getattr(import_module("planted"), kernel),
        reference=lambda x: 2 * x,
        timed=False,
    )


def hunt(kernel, site):
    return _run(hunt_gate, site, kind="hunt")


def small_hunt(kernel, site):
    COSTLY_PROBES.clear()
    return hunt(kernel, site)


def screen(kernel, site, sized=False):
    COSTLY_PROBES.clear()
    options = {"kernel": kernel, "sized": sized}
    settings = {
        "cases": "inside:cases",
        "options": options,
        "trials": 4,
        "probe_seconds": 0 if sized else 120,
    }
    return _run(screen_gate, site, kind="screen", **settings)


def screen_with_sizes(kernel, site):
    return screen(kernel, site, sized=True)


def large_screen(kernel, site):
    case = Case(
        name="a",
        inputs=lambda: (torch.randn(1 << 31, device="cuda", dtype=torch.bfloat16),),
        candidate=import_module("planted").right_when_tuned,
        reference=lambda x: x.float() * 2,
        tolerance=1e-2,
    )
    with torch.no_grad():
        result = check_results([case], 3, torch.device("cuda"), site)
    return with_checks(result, peak=torch.cuda.max_memory_allocated() / (4 << 30))


if __name__ == "__main__":
    function, kernel, site = sys.argv[1:]
    torch.set_grad_enabled("hunt" in function)
    Path("result.json").write_text(globals()[function](kernel, Path(site)).model_dump_json())
