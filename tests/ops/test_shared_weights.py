"""What the plugins do with a server's tensors, without the server."""

from contextlib import nullcontext

import pytest
import torch

from kernelgate import ops
from kernelgate.ops.integrations.serving import admission, shared_weights, weight_formats
from kernelgate.ops.integrations.serving.server import DoesNotFit
from kernelgate.ops.integrations.serving.tally import MOST_TOKENS
from kernelgate.ops.integrations.sglang import plugin as sglang_plugin
from kernelgate.ops.integrations.vllm import plugin as vllm_plugin
from kernelgate.ops.native import modules
from kernelgate.ops.routing import count_routes


class ServerParameter(torch.nn.Parameter):
    pass


@pytest.mark.parametrize("per_row", [False, True])
def test_a_servers_weight_is_read_where_it_is(per_row, device, dense, assert_linear):
    weight = ServerParameter(torch.zeros(200, 256, device=device).to(torch.float8_e4m3fn), False)
    scales = ServerParameter(-torch.ones((200, 1) if per_row else (2, 2), device=device), False)
    bias = ServerParameter(torch.randn(200, dtype=torch.float16, device=device))
    x = torch.randn(3, 256, dtype=torch.float16, device=device)
    for _ in range(2):
        with count_routes() as counts:
            y = shared_weights.linear(x, "fp8", [weight, scales], 200, bias)
        assert counts == {"plain": 1}
        assert_linear(y, x, dense(weight, scales[:, 0] if per_row else scales), bias)
        weight.copy_(ops.quantize_fp8(torch.randn(200, 256))[0])
        scales.copy_(torch.rand_like(scales) / 100)


@pytest.mark.parametrize("largest", [MOST_TOKENS, MOST_TOKENS + 1])
@torch.no_grad()
def test_a_compiled_graph_runs_one_kernel_and_drops_the_other(largest, device, request):
    library = shared_weights.define_choice(lambda: largest, settled=lambda: False)
    request.addfinalizer(library._destroy)
    codes, scales = (t.to(device) for t in ops.quantize_fp8(torch.randn(64, 128)))
    x, packed = torch.randn(2, 128, dtype=torch.float16, device=device), ops.prepare_fp8(codes, scales)

    def layer(x):
        theirs = ops.fp8_linear(x, packed, backend="torch")
        return torch.ops.kernelgate.ours_or_theirs(x, "fp8", [codes, scales], 64, None, theirs)

    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with count_routes() as counts:
        y = compiled(x)
    route = "plain" if largest <= MOST_TOKENS else "torch"
    assert counts == {route: 1}
    assert torch.equal(y, ops.fp8_linear(x, packed, backend=route))


@pytest.mark.parametrize("settled", [False, True])
@torch.no_grad()
def test_only_a_graph_that_promises_it_reads_its_weights_early(settled, device, request, monkeypatch):
    library = shared_weights.define_choice(lambda: 1, settled=lambda: settled)
    request.addfinalizer(library._destroy)
    seen = []
    monkeypatch.setattr(
        weight_formats.fp8, "fp8_linear", lambda x, w, bias: seen.append(w.settled) or x.clone()
    )
    codes, scales = (t.to(device) for t in ops.quantize_fp8(torch.randn(128, 128)))
    x = torch.randn(2, 128, dtype=torch.float16, device=device)
    shared_weights.linear(x, "fp8", [codes, scales], 128, None)
    choose = torch.compile(
        lambda x: torch.ops.kernelgate.ours_or_theirs(x, "fp8", [codes, scales], 128, None, x),
        backend="aot_eager",
    )
    choose(x)
    assert seen == [False, settled]


@pytest.mark.parametrize(("server", "plugin"), [("vLLM", vllm_plugin), ("SGLang", sglang_plugin)])
def test_with_both_switches_off_a_plugin_changes_nothing_and_says_so(server, plugin, monkeypatch, caplog):
    monkeypatch.setenv("KERNELGATE_FP8_BACKEND", "torch")
    monkeypatch.setenv("KERNELGATE_BF16_BACKEND", "torch")
    plugin.register()
    assert f"leaves every layer to {server}: KERNELGATE_FP8_BACKEND and" in caplog.text


@pytest.mark.parametrize(
    ("installed", "too_old"),
    [
        ("0.26.0", True),
        ("0.9.2.post1+cu129", True),
        ("0.36.0", False),
        ("1.2.0", False),
        ("0.1.dev77", False),
    ],
)
def test_only_an_earlier_release_is_refused_for_its_number(installed, too_old, monkeypatch):
    monkeypatch.setattr("kernelgate.ops.integrations.serving.server.version", lambda _: installed)
    with pytest.raises(DoesNotFit, match=r"needs vLLM 0\.36 or later") if too_old else nullcontext():
        vllm_plugin.VLLM.require_a_recent_version()


@pytest.mark.parametrize(
    ("wheels", "reason"),
    [([], "install this GPU's kernelgate wheel"), ([8], "sm80 is for an older GPU"), ([8, 9], None)],
)
def test_only_hoppers_own_wheel_serves(wheels, reason, with_plugins):
    with_plugins(*(modules.Plugin(f"sm{chip}0", None, ((chip, 0),), ((chip, 0),)) for chip in wheels))
    with pytest.raises(DoesNotFit, match=reason) if reason else nullcontext():
        admission.require_hoppers_wheel()
