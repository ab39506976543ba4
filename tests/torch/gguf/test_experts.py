import numpy as np
import pytest

import precision_select as ps
from precision_select.arrays import cupy_library
from precision_select.weights.routing import routed_product

from ...support import element_error, normal, on_devices, random_weight, to_host

torch, gguf, transformers = (pytest.importorskip(name) for name in ("torch", "gguf", "transformers"))
from precision_select.torch import from_gguf  # noqa: E402

from ...torch_support import both_devices, miss, needs_torch, precisions  # noqa: E402
from .models import IDS, in_q8_0, logits_miss, original  # noqa: E402


def mixture():
    return original("qwen3_moe", num_experts=8, num_experts_per_tok=3, moe_intermediate_size=32, norm_topk_prob=True)


@on_devices
@pytest.mark.parametrize(("name", "n", "k"), [("q4_0", 7, 96), ("q6_k", 35, 1280), ("iq2_xxs", 17, 4352)])
def test_one_launch_takes_each_tokens_own_experts(place, name, n, k):
    (stack, values), x = random_weight(place, name, 5, n, k), normal(3, k) + np.float32(3)
    chosen = np.array([[4, 0], [4, 4], [1, 3]])
    result = to_host(routed_product(place.put(x), x.dtype, stack, place.put(chosen), cupy_library()))
    for token, choice in np.ndindex(chosen.shape):
        assert element_error(result[token, choice], x[token], values[chosen[token, choice]].T.astype("f")) < 1e-6


@both_devices
def test_the_router_keeps_its_floor(saved, device, observed):
    ours = from_gguf(saved(mixture()), device=device, dtype=torch.bfloat16)
    with ps.override("bf16_f32"):
        ours(IDS.to(device))
    found, path = precisions(observed), "model.layers.1.mlp"
    assert (found[f"{path}.gate"], found[f"{path}.experts.up_proj"]) == ("f32_f32", "bf16_f32")
    assert {seen.decision.out_dtype.name for seen in observed if seen.op == f"{path}.gate"} == {"float32"}


@both_devices
def test_each_expert_has_its_own_scale(saved, device):
    theirs, scales = mixture(), np.linspace(0.3, 3, 8, dtype="f")
    ours = from_gguf(saved(theirs, tensors={"blk.0.ffn_down_exps.scale": scales}), device=device)
    theirs.model.layers[0].mlp.experts.down_proj *= torch.from_numpy(scales)[:, None, None]
    assert logits_miss(ours, theirs) < 1e-4


@both_devices
@needs_torch(2, 10, reason="transformers does not compile whole before that")
@pytest.mark.slow
def test_it_compiles_whole_and_passes_gradients_on(saved, device):
    theirs = mixture()
    ours = from_gguf(saved(theirs), device=device)
    with ps.override("f32"):
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")(IDS.to(device), use_cache=False).logits
        assert miss(compiled.cpu(), theirs(IDS).logits) < 1e-4
        inputs = [torch.ones(1, 3, 64).cumsum(2).sin().to(model.device).requires_grad_() for model in (ours, theirs)]
        for model, x in zip((torch.compile(ours, backend="aot_eager"), theirs), inputs, strict=True):
            model(inputs_embeds=x, use_cache=False).logits.square().sum().backward()
    assert miss(inputs[0].grad.cpu(), inputs[1].grad) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [in_q8_0, lambda name, values: values])
def test_a_graph_follows_the_router(saved, stored):
    theirs, x = mixture(), torch.zeros(2, 1, 64, device="cuda")
    block, graph = from_gguf(saved(theirs, stored=stored), device="cuda").model.layers[0].mlp, torch.cuda.CUDAGraph()
    with ps.override("f32"):
        block(x)
        with torch.cuda.graph(graph):
            result = block(x)
    for seed in range(3):
        x.copy_(values := torch.from_numpy(normal(2, 1, 64, seed=seed)))
        graph.replay()
        assert miss(result.cpu(), theirs.model.layers[0].mlp(values), -1) < 1e-5
