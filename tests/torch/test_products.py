import copy
import io
import logging

import numpy as np
import pytest

import precision_select as ps

from ..support import error, gguf_values, limit, normal, random_blocks, wide

torch = pytest.importorskip("torch")
from precision_select.torch import convert  # noqa: E402

from ..torch_support import Model, both_devices, miss  # noqa: E402


@both_devices
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "complex64"])
def test_tensors_in_and_out(device, dtype):
    dtype = getattr(torch, dtype)
    a, b, c = (torch.randn(*shape, device=device, dtype=dtype) for shape in ((3, 17, 41), (19, 40), (19,)))
    result = ps.gemm(a[..., 1:], b.mH, c, alpha=2, beta=3)
    assert (type(result), result.dtype, result.device) == (torch.Tensor, dtype, a.device)
    exact = 2 * a[..., 1:].cdouble() @ b.mH.cdouble() + 3 * c
    assert miss(result, exact) < 5e-3
    assert ps.matmul(b[0], b[1], out_dtype=torch.complex128).shape == ()


@both_devices
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 4), (4, 2)),
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((2, 3, 4), (4, 2)),
    ],
)
def test_gradients_of_gemm(device, dtype, a, b):
    inputs = [torch.randn(s, device=device, dtype=getattr(torch, dtype), requires_grad=True) for s in (a, b, ())]

    def gemm(*tensors):
        return ps.gemm(*tensors, alpha=0.5 if dtype == "float64" else 1 - 2j, beta=3)

    assert torch.autograd.gradcheck(gemm, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(gemm, inputs, fast_mode=True)


@both_devices
@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4)])
def test_gradients_of_linear(device, shape):
    inputs = [torch.randn(s, device=device, dtype=torch.float64, requires_grad=True) for s in (shape, (5, 4), (5,))]
    assert torch.autograd.gradcheck(ps.linear, inputs)


@both_devices
@pytest.mark.parametrize(
    ("rules", "keywords", "expected"),
    [
        ("f16", {}, "bf16_f32"),
        ("f16,*.gradient=f32", {}, "f32_f32"),
        ("bf16,*.up=f32", {}, "f32_f32"),
        ("f16,require=f32", {}, "f32_f32"),
        ("f32,up.gradient=force:f16", {}, "f16_f16"),
        ("bf16", {"precision": "f16_f32"}, "f16_f32"),
    ],
)
def test_backward_runs_under_the_overrides_of_forward(device, caplog, rules, keywords, expected):
    x, w = (torch.randn(64, 256, device=device, requires_grad=True) for _ in range(2))
    with ps.override(rules):
        y = ps.linear(x, w, op="mlp.up.weight", **keywords)
    with ps.override("f64"), caplog.at_level(logging.DEBUG, "precision_select"):
        y.backward(upstream := torch.randn_like(y))
    assert {(m.split()[0], m.partition(": ")[2].split()[0]) for m in caplog.messages} == {("mlp.up.gradient", expected)}
    assert limit(expected) / 200 < miss(x.grad, upstream.double() @ w.double()) < limit(expected)
    assert miss(w.grad, upstream.double().T @ x.double()) < limit(expected)


@both_devices
def test_backward_is_checked_and_keeps_the_site_of_forward(device, observed):
    x, w = (torch.randn(64, 256, device=device, dtype=torch.float64, requires_grad=True) for _ in range(2))
    with ps.override("f64,*keeps_the_site_of_forward:*=1e-4"):
        y = ps.linear(x, w)
    y.backward(upstream := torch.randn_like(y))
    assert ["fastest within tolerance=0.0001" in seen.decision.reason for seen in observed] == [True] * 3
    assert miss(x.grad, upstream @ w) < 1e-4


def test_rules_and_floors_look_through_pefts_wrappers(observed):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["down_proj"], modules_to_save=["lm_head"])
    model = convert(peft.get_peft_model(Model(), config))
    with ps.override("f16,*.down_proj=f32"):
        model(torch.arange(4)).sum().backward()
    chosen = {seen.op.removeprefix("base_model.model."): seen.decision.precision for seen in observed}
    assert chosen["mlp.down_proj.base_layer"] == "f32_f32" and chosen["lm_head.modules_to_save.default"] == "bf16_f32"


@pytest.mark.gpu
def test_backward_runs_under_the_environment_of_forward(monkeypatch):
    x, w = (torch.randn(64, 256, device="cuda", requires_grad=True) for _ in range(2))
    monkeypatch.setenv("PRECISION_SELECT", "f32")
    y = ps.linear(x, w)
    monkeypatch.setenv("PRECISION_SELECT", "bf16")
    y.backward(upstream := torch.randn_like(y))
    assert miss(x.grad, upstream.double() @ w.double()) < limit("f32_f32")


@both_devices
@pytest.mark.parametrize("kind", ["tensor blocks", "array blocks", "prepared"])
def test_gradients_flow_through_a_frozen_weight(device, kind):
    pytest.importorskip("gguf")
    blocks = random_blocks("q4_k", 48, 256)
    values = torch.from_numpy(gguf_values(blocks, "q4_k")).to(device)
    if kind == "prepared":
        weight = ps.prepare(torch.nn.Parameter(values), precision="f16_f16")
    elif kind == "tensor blocks":
        weight = ps.quantized(torch.from_numpy(blocks).to(device), "q4_k", shape=(48, 256))
    else:
        weight = ps.quantized(__import__("cupy").asarray(blocks) if device == "cuda" else blocks, "q4_k", (48, 256))
    x = torch.randn(2, 20, 256, device=device, requires_grad=True)
    y = ps.linear(x, weight)
    y.backward(upstream := torch.randn_like(y))
    assert miss(y, x.double() @ values.double().T) < 5e-3
    assert miss(x.grad, upstream.double() @ values.double()) < 5e-3
    assert miss(weight[torch.tensor([3, 1], device=device)], values[[3, 1]]) < 5e-4


@both_devices
def test_out_and_autograd(device):
    a, out = torch.randn(4, 4, device=device, requires_grad=True), torch.ones(4, 4, device=device)
    with pytest.raises(ValueError, match="out must be left out where gradients are recorded"):
        ps.matmul(a, a, out=out)
    loss = (a * out).sum()
    with torch.no_grad():
        assert ps.matmul(a, a, out=out) is out
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_conjugate_and_negated_views():
    a = torch.randn(4, 4, dtype=torch.complex64)
    assert miss(ps.matmul(a.conj().imag, a.real), -a.imag @ a.real) < 1e-6
    with pytest.raises(ValueError, match="cannot be a conjugate view"):
        ps.matmul(a.conj(), a, out=torch.empty_like(a).conj())


def test_tensors_do_not_mix_with_arrays():
    with pytest.raises(TypeError, match=r"b must be where a is \(PyTorch on the host\); got NumPy"):
        ps.matmul(torch.ones(2, 2), np.ones((2, 2)))
    with pytest.raises(TypeError, match="must be dense"):
        ps.matmul(torch.eye(2).to_sparse(), torch.ones(2, 2))


@both_devices
def test_a_converted_model_is_still_the_model(device):
    model, ids = Model(), torch.arange(40, device=device).reshape(2, 20)
    plain = copy.deepcopy(model).to(device).double()
    assert convert(convert(model)) is model and model.to(device).lm_head.weight is model.embed.weight
    assert list(model.state_dict()) == list(plain.state_dict())
    for each in (model, plain):
        each(ids).square().sum().backward()
    assert miss(model.embed.weight.grad, plain.embed.weight.grad) < 1e-2

    for each in (model, plain):
        each.mlp.up_proj.weight.data.mul_(-2)  # no version counter sees this
    saved = io.BytesIO()
    torch.save(model, saved)
    saved.seek(0)
    with torch.inference_mode():
        assert miss(model(ids), plain(ids)) < 1e-2
    assert miss(torch.load(saved, weights_only=False).double()(ids), plain(ids)) < 1e-6
    model.load_state_dict((other := Model().to(device)).state_dict())
    assert miss(model(ids), other(ids).double()) < 1e-2


def test_convert_reaches_layers_under_accelerates_hooks(observed):
    hooks = pytest.importorskip("accelerate.hooks")
    model, ids = Model(), torch.arange(4)
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.AlignDevicesHook("cpu"))
    convert(convert(model))(ids)
    hooks.remove_hook_from_module(model, recurse=True)
    model(ids)
    assert [seen.op for seen in observed] == ["mlp.up_proj", "mlp.down_proj", "lm_head"] * 2


@both_devices
def test_convert_reaches_an_encoder_in_inference(device, observed):
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 1).to(device).eval(), torch.randn(2, 5, 32, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    with torch.no_grad():
        exact = model(x, src_key_padding_mask=padding)
        assert miss(convert(model)(x, src_key_padding_mask=padding)[~padding], exact[~padding]) < 1e-5
    assert [seen.op for seen in observed] == ["layers.0.linear1", "layers.0.linear2"]


def test_convert_says_what_it_cannot_reach():
    with pytest.warns(UserWarning, match="no plain nn.Linear in this Conv1d; ps.accelerate"):
        convert(torch.nn.Conv1d(1, 1, 1))
    model = Model()
    model.lm_head.forward = lambda x, old=model.lm_head.forward: old(x)
    with pytest.warns(UserWarning, match="forward has been replaced, such as 'lm_head'"):
        convert(model)


@both_devices
@pytest.mark.parametrize("precision", ["f32", "bf16", "f16"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_results_are_contiguous_and_can_be_changed_in_place(device, precision, dtype):
    dtype = getattr(torch, dtype)
    layer, x = convert(torch.nn.Linear(16, 8).to(device, dtype)), torch.randn(3, 5, 7, 16, device=device, dtype=dtype)
    for view in (x.transpose(0, 1), x.permute(2, 0, 1, 3), x.mT.contiguous().mT, x[:1].expand(3, 5, 7, 16)):
        with ps.override(precision):
            y = layer(view)
        assert y.is_contiguous()
        y.relu_().sum().backward()


@both_devices
def test_c_gets_a_zero_gradient_when_beta_is_zero(device):
    a, c = torch.ones(2, 2, device=device), torch.ones(2, device=device, requires_grad=True)
    ps.gemm(a, a, c, beta=0).backward(torch.full_like(a, torch.inf))
    assert c.grad.tolist() == [0, 0]


@both_devices
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(64,), (2, 64, 64)])
def test_backward_accepts_the_tolerance_that_forward_did(device, dtype, shape):
    x = torch.randn(2, 8, 64, device=device, requires_grad=True)
    w = torch.randn(shape, device=device, dtype=getattr(torch, dtype), requires_grad=True)
    ps.matmul(x, w, tolerance=1e-5).square().sum().backward()
    wide = [t.detach().double().requires_grad_() for t in (x, w)]
    torch.matmul(*wide).square().sum().backward()
    assert miss(x.grad, wide[0].grad) < 1e-5 and miss(w.grad, wide[1].grad) < torch.finfo(w.dtype).eps


@both_devices
def test_a_gradient_without_memory(device):
    x, w = (torch.randn(4, 4, device=device, requires_grad=True) for _ in range(2))
    ps.linear(x, w).sgn().sum().backward()
    assert not x.grad.any() and not w.grad.any()


@both_devices
def test_a_wrapper_goes_to_pytorchs_own_product(device):
    from torch.testing._internal.two_tensor import TwoTensor

    x, first, second = (torch.randn(8, 8, device=device) for _ in range(3))
    result = ps.gemm(x, TwoTensor(first, second)[1:].mT, x[0, 1:], alpha=2, beta=3)
    assert miss(result.b, 2 * x @ second[1:].T + 3 * x[0, 1:]) < 1e-6
    with pytest.warns(UserWarning, match="PyTorch multiplies a TwoTensor in its own way"):
        ps.linear(x, TwoTensor(first, second), precision="bf16")
    assert miss(ps.linear(x, TwoTensor(first, second), require="f32_accumulate").a, x @ first.T) < 1e-6
    for keywords in ({"tolerance": 1e-3}, {"require": "f32"}, {"require": "f64"}):
        message = "TwoTensor of torch.float32 in its own way, which cannot be held to {}={}".format(
            *next(iter(keywords.items()))
        )
        with pytest.raises(ValueError, match=message):
            ps.linear(x, TwoTensor(first, second), **keywords)
        with pytest.raises(ValueError, match=message), ps.override(**keywords):
            ps.linear(x, TwoTensor(first, second))
    with pytest.raises(TypeError, match="memory of its own; got a TwoTensor"):
        ps.prepare(TwoTensor(first, second))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this PyTorch has no DTensor")
def test_a_dtensor_is_held_to_what_its_type_gives():
    from torch.distributed import tensor
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        x = tensor.distribute_tensor(torch.ones(8, 8), tensor.init_device_mesh("cpu", (1,)))
        assert (ps.matmul(x, x, require="f32", tolerance=1e-4).to_local() == 8).all()
        for given, keywords in ((x, {"tolerance": 1e-9, "out_dtype": "f64"}), (x.bfloat16(), {"require": "f32"})):
            with pytest.raises(ValueError, match="cannot be held to"):
                ps.matmul(given, given, **keywords)
    finally:
        torch.distributed.destroy_process_group()


def test_a_torchao_model_keeps_its_results():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(4, 64)
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected = model(x)
    with ps.accelerate(model):
        assert torch.equal(model(x), expected)
    assert torch.equal(convert(model)(x), expected)


@both_devices
def test_freed_storage_is_refused(device):
    a = torch.ones(8, 8, device=device)
    view = a[2:]
    a.untyped_storage().resize_(0)
    for freed in (a, view):
        with pytest.raises(RuntimeError, match="must have memory of its own"):
            ps.matmul(freed, torch.ones(8, 8, device=device))


@both_devices
def test_patterns_match_the_paths_of_a_converted_model(device, monkeypatch, caplog):
    rules = "f16,*.down_proj=f32"
    monkeypatch.setenv("PRECISION_SELECT", rules)
    with ps.override(rules if device == "cpu" else None), caplog.at_level(logging.DEBUG, "precision_select"):
        convert(Model().to(device))(torch.arange(4, device=device))
    chosen = {message.split()[0]: message.partition(": ")[2].split()[0] for message in caplog.messages}
    assert chosen == {"mlp.up_proj": "f16_f16", "mlp.down_proj": "f32_f32", "lm_head": "bf16_f32"}


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cublaslt", "cublas"])
def test_pytorchs_stream_and_allocator_are_used(backend):
    import cupy

    a, b = normal(1024, 512), normal(512, 1024)
    source, right = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    left, stream = torch.zeros_like(source), torch.cuda.Stream()
    with ps.override(backend=backend), cupy.cuda.using_allocator(lambda size: pytest.fail("CuPy's pool was used")):
        ps.matmul(left, right, precision="f16")
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)  # work on any other stream would overtake the copy
            result = ps.matmul(left.copy_(source), right, precision="f16").cpu()
    assert error(result, wide(a) @ wide(b)) < limit("f16_f16")
