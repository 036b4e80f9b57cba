import sys

from kernelgate.gates.kinds.hunt import preloading
from kernelgate.gates.probes.processes import Child


def test_only_what_does_not_start_cuda_is_imported_ahead_of_the_forks(tmp_path, monkeypatch):
    modules = {"before": "", "starts_cuda": "", "needs_it": "import starts_cuda", "after": ""}
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(preloading, "_cuda_has_started", lambda: "starts_cuda" in sys.modules)

    def work(send):
        preloading.preload_without_cuda([*modules], {})
        send([name for name in modules if name in sys.modules])

    with Child(work) as child:
        assert list(child) == [["before", "after"]]
