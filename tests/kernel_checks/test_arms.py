from itertools import product

import torch
import transformers

from kernel_checks import arms, mixture


def tiny_llama(intermediate_size=200):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 97,
        "hidden_size": 64,
        "intermediate_size": intermediate_size,
        "num_attention_heads": 4,
    }
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def test_the_fp8_arms_differ_from_the_model_but_not_from_each_other():
    model, token = tiny_llama(), torch.tensor([[5]])
    unquantised = model(token).logits
    pair = arms.fp8(model)
    with pair.count_routes() as control_routes:
        control = pair.control(token).logits
    with pair.count_routes() as candidate_routes:
        candidate = pair.candidate(token).logits
    torch.testing.assert_close(candidate, control, atol=1e-5, rtol=0)
    assert (control - unquantised).abs().max() > 1e-4
    assert not control_routes
    assert set(candidate_routes) == {"prescaled"}


def test_the_bf16_control_stays_torchs_own():
    pair = arms.bf16(tiny_llama().bfloat16())
    assert type(pair.control.lm_head) is torch.nn.Linear
    assert type(pair.candidate.lm_head) is not torch.nn.Linear
    assert pair.candidate.lm_head.weight.data_ptr() == pair.control.lm_head.weight.data_ptr()


TOKENS = torch.arange(40)[None]


def test_a_mixture_computes_what_its_dense_model_did_and_uses_every_expert():
    model = tiny_llama(intermediate_size=256)
    dense, chosen = model(TOKENS).logits, set()
    block = mixture.from_dense(model).model.layers[0].mlp
    block.experts.register_forward_pre_hook(lambda _, inputs: chosen.update(inputs[1].flatten().tolist()))
    torch.testing.assert_close(model(TOKENS).logits, dense, atol=1e-6, rtol=0)
    assert chosen == set(range(mixture.TOP_K * mixture.COPIES))


def test_a_mixture_fits_in_fp16_where_its_dense_mlp_does():
    model, x = tiny_llama(intermediate_size=256), 30 * torch.randn(40, 64)
    mlp = model.model.layers[0].mlp
    mlp.down_proj.weight.data *= 40_000 / mlp(x).abs().max().detach()
    assert mixture.from_dense(model).model.layers[0].mlp.half()(x.half()).isfinite().all()


def test_any_wrong_expert_of_a_mixture_shows():
    block = mixture.from_dense(tiny_llama(intermediate_size=256)).model.layers[0].mlp
    x, experts = torch.randn(1, 64), mixture.TOP_K * mixture.COPIES
    ids, weights = block.route(x)
    right = block.experts(x, ids, weights)
    for slot, shift in product(range(mixture.TOP_K), range(1, experts)):
        wrong = ids.clone()
        wrong[0, slot] = (wrong[0, slot] + shift) % experts
        assert (block.experts(x, wrong, weights) - right).norm() > 0.1 * right.norm()


def test_only_the_candidate_runs_a_mixture_through_the_kernel():
    pair = arms.experts(tiny_llama(intermediate_size=256))
    with pair.count_routes() as control_routes:
        control = pair.control(TOKENS[:, :3]).logits
    with pair.count_routes() as candidate_routes:
        candidate = pair.candidate(TOKENS[:, :3]).logits
    torch.testing.assert_close(candidate, control, atol=1e-5, rtol=0)
    assert not control_routes
    assert candidate_routes["experts"] == 2
