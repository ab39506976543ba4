"""Which attention a block gives, and attention in BF16."""

import pytest

import precision_select as ps

torch = pytest.importorskip("torch")
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from ...torch_support import both_devices, miss  # noqa: E402

LIMIT = 1.2e-2


def attend(*arguments, **keywords):
    return torch.nn.functional.scaled_dot_product_attention(*arguments, **keywords)


def inputs(device, length=96, key_heads=4):
    return [torch.randn(2, heads, length, 32, device=device) for heads in (4, key_heads, key_heads)]


def errors(tensors, upstream=1.0, axis=None, **keywords):
    """Of the result, and of each input's gradient."""
    given = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    wide = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in tensors]
    with ps.accelerate(), ps.override("bf16"):
        result = attend(*given, **keywords)
        with torch.no_grad():
            assert miss(attend(*given, **keywords), result) < LIMIT
    with sdpa_kernel(SDPBackend.MATH):
        exact = attend(*wide, **keywords)
    assert result.dtype == torch.float32
    upstream = torch.randn_like(result) * upstream if isinstance(upstream, float) else upstream
    found, wanted = (
        torch.autograd.grad(y, [x for x in inputs if x.requires_grad], upstream)
        for y, inputs in ((result, given), (exact, wide))
    )
    return [miss(x, y, axis) for x, y in zip((result, *found), (exact, *wanted), strict=True)]


def assert_within(found):
    assert all(LIMIT / 100 < error < LIMIT for error in found), found


@both_devices
@pytest.mark.parametrize("kind", ["plain", "causal", "grouped", "scale", "boolean mask", "learned bias"])
def test_results_and_gradients(device, kind):
    tensors = inputs(device, key_heads=2 if kind == "grouped" else 4)
    tensors += {
        "boolean mask": [torch.rand(2, 1, 96, 96, device=device) < 0.5],
        "learned bias": [torch.randn(4, 96, 96, device=device) + 3000],
    }.get(kind, [])
    keywords = {"causal": {"is_causal": True}, "grouped": {"enable_gqa": True}, "scale": {"scale": 0.05}}
    assert_within(errors(tensors, **keywords.get(kind, {})))


@both_devices
@pytest.mark.parametrize("upstream", [1e-12, 1e10])
@pytest.mark.parametrize("sizes", [(1e7, 1e-7, 1e9), (1e-7, 1e7, 1e-12), (1e-2, 1e-2, 1)])
def test_nothing_overflows_or_vanishes(device, sizes, upstream):
    tensors = [x * size for x, size in zip(inputs(device), sizes, strict=True)]
    assert_within(errors(tensors, upstream, is_causal=True))


@both_devices
@pytest.mark.parametrize("masking", [None, "boolean", "added"])
def test_the_mean_of_the_keys_in_use_is_taken_off(device, masking):
    query, key, value = inputs(device)
    key, used = key + 150 * torch.randn(32, device=device), torch.arange(96, device=device)[None] < 80
    key[..., 80:, :] *= -3 if masking else 1
    masks = {None: [], "boolean": [used], "added": [torch.where(used, 0.0, -1e9)]}[masking]
    assert_within(errors([query, key, value, *masks])[:4])
    rounded = attend(*(x.bfloat16() for x in (query, key, value)), *masks[: masking == "boolean"])
    assert miss(rounded, attend(query, key, value, *masks)) > 5 * LIMIT


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_a_long_sequence_on_each_kernel(backend):
    tensors = [torch.randn(1, 2, 8192, 64, device="cuda") for _ in range(3)]
    with sdpa_kernel(getattr(SDPBackend, backend)):
        assert_within(errors(tensors, 1e-8))


@both_devices
@pytest.mark.parametrize("card", ["H100", "RTX 4090"])
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("low", [-1e4, -65504.0, -1e9, -1e20, -1e38, torch.finfo(torch.float32).min, -torch.inf, False])
def test_a_row_that_is_masked_whole_gives_what_pytorch_gives(device, card, key_heads, low):
    is_kept = torch.ones(96, 96, dtype=torch.bool, device=device).tril()
    is_kept[:, :8] = False  # the padding on the left, whose own rows have no key
    mask = is_kept if low is False else torch.where(is_kept, 0.0, low)
    if low is not False:
        mask[1, 48:] += low  # as where a causal mask and one for padding are added
    query, key, value = (x.requires_grad_() for x in inputs(device, key_heads=key_heads))
    theirs = attend(query, key, value, mask, enable_gqa=key_heads < 4)
    with ps.accelerate(fast=True), ps.override(gpu=card), ps.record() as recording:
        result = attend(query, key, value, mask, enable_gqa=key_heads < 4)
    assert (result - theirs).norm(dim=-1).le(3e-2 * theirs.norm(dim=-1)).all()
    assert all(x.isfinite().all() for x in torch.autograd.grad(result.sum(), (query, key, value)))
    (row,) = recording.rows
    assert row["precision"] == "bf16_f32" and not row["passed_on"]


@both_devices
def test_a_nan_stays_in_its_row(device):
    tensors = inputs(device)
    tensors[0][0, 0, 5, 0] = torch.nan
    with ps.accelerate(), ps.override("bf16"):
        result = attend(*tensors)
    assert miss(result[..., 6:, :], attend(*tensors)[..., 6:, :]) < LIMIT


@both_devices
@pytest.mark.parametrize("rules", ["bf16,attention=f32", "bf16,require=f32", "1e-2", "tf32", "split", "f16", "f16_f32"])
def test_a_floor_rule_or_tolerance_keeps_fp32(device, rules):
    tensors = inputs(device)
    with ps.accelerate(), ps.override(rules):
        assert torch.equal(attend(*tensors), torch.ops.aten.scaled_dot_product_attention(*tensors))
        with torch.autocast(device, torch.bfloat16):
            cast = attend(*tensors)
    assert torch.equal(cast, attend(*tensors).bfloat16())


@pytest.mark.parametrize(
    ("rules", "card", "queries", "expected"),
    [
        (None, None, 96, "f32_f32"),
        (None, "h100", 96, "bf16_f32"),
        (None, "rtx4090", 96, "bf16_f32"),
        (None, "t4", 96, "f32_f32"),
        (None, "h100", 1, "f32_f32"),
        ("class", "h100", 1, "bf16_f32"),
    ],
)
def test_what_each_card_gets(observed, rules, card, queries, expected):
    query, key, value = inputs("cpu")
    with ps.accelerate(fast=True), ps.override(rules, gpu=card):
        result = attend(query[..., :queries, :], key, value)
    assert [(seen.op, seen.decision.precision) for seen in observed] == [("attention", expected)]
    assert torch.equal(result, attend(query[..., :queries, :], key, value)) == (expected == "f32_f32")


def test_each_step_of_decoding_is_looked_at_where_it_is_lowered():
    query, key, value = inputs("cpu")
    with ps.accelerate(), ps.override("bf16"):
        steps = [
            attend(query[..., :1, :], key[..., :n, :], value[..., :n, :], key[0, 0, :n, 0][None]) for n in (20, 21)
        ]
        with pytest.raises(RuntimeError):
            attend(query[..., :1, :], key, value.double())
    exact = attend(query[..., :1, :], key[..., :21, :], value[..., :21, :], key[0, 0, :21, 0][None])
    assert 1e-4 < miss(steps[1], exact) < 1e-2


LOWEST = torch.finfo(torch.float32).min
# From whether each of 16 slots is in use, the keywords that say so.
MASKINGS = {
    "boolean": lambda used: {"attn_mask": used.expand(8, 16)},
    "-inf": lambda used: {"attn_mask": torch.where(used, 0.0, -torch.inf)[None]},
    "lowest": lambda used: {"attn_mask": torch.where(used, 3000.0, LOWEST).expand(2, 1, 8, 16)},
    "for each head": lambda used: {"attn_mask": used.repeat(4, 8, 1)},
    "causal": lambda used: {"is_causal": True},
}


@both_devices
@pytest.mark.parametrize("masking", MASKINGS)
@pytest.mark.parametrize(("keys", "values"), [(1e10, 0), (0, 1e10), (1e30, 1e33), (0, -LOWEST)])
def test_a_caches_unused_slots_hold_anything(device, masking, keys, values):
    query, key, value = inputs(device, 16)
    query, keywords = query[..., :8, :], MASKINGS[masking](torch.arange(16, device=device) < 8)
    key[..., 8:, :], value[..., 8:, :] = keys, values
    given, exact = (
        [x.to(dtype).requires_grad_() for x in (query.clone(), key.clone(), value.clone())]
        for dtype in (torch.float32, torch.float64)
    )
    with ps.accelerate(), ps.override("bf16"):
        result = attend(*given, **keywords)
    wanted = attend(exact[0], exact[1][..., :8, :], exact[2][..., :8, :], is_causal=masking == "causal")
    assert_within([miss(result, wanted)])
    if values < 1e38:  # beyond that, FP32's own gradients are NaN
        upstream = torch.randn_like(result)
        gradients = zip(
            *(torch.autograd.grad(y, x, upstream) for y, x in ((result, given), (wanted, exact))), strict=True
        )
        assert_within([miss(*pair) for pair in gradients])


@both_devices
def test_unused_slots_beside_rows_of_padding_and_under_a_mild_mask(device):
    query, key, value = inputs(device, 16)
    value[..., 8:, :] = 1e10
    for low in (LOWEST, -1e4):
        mask = torch.zeros(16, 16, device=device)
        mask[:, 8:] = low
        if low == LOWEST:
            mask[0] = low
        with ps.accelerate(fast=True), ps.override(gpu="RTX 4090"):
            result = attend(query, key, value, mask)
        theirs = attend(query, key, value, mask)
        assert (result - theirs)[..., 0, :].norm() <= 1e-2 * theirs[..., 0, :].norm()
        assert_within([miss(result[..., 1:, :], theirs[..., 1:, :])])


def test_a_slot_that_one_head_of_a_group_uses_keeps_its_value():
    query, key, value = inputs("cpu", 16, key_heads=2)
    value[..., 8:, :] *= 1e4
    mask = torch.ones(4, 16, 16, dtype=torch.bool)
    mask[::2, :, 8:] = False
    assert_within(errors([query, key, value, mask], enable_gqa=True)[:1])


@both_devices
def test_an_expanded_mask_is_not_copied(device):
    tensors, sizes = inputs(device, 512), []
    mask = torch.randn(2, 1, 1, 512, device=device).expand(2, 4, 512, 512)

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            if torch.is_tensor(result):
                sizes.append(result.untyped_storage().nbytes())
            return result

    with ps.accelerate(), ps.override("bf16"), Sizes():
        result = attend(*tensors, mask)
    assert max(sizes) <= tensors[0].nbytes
    assert_within([miss(result, attend(*tensors, mask))])


@pytest.mark.parametrize(
    ("device", "kind"),
    [("cpu", "no heads"), ("cpu", "five axes"), ("cpu", "switched off")]
    + [pytest.param("cuda", kind, marks=pytest.mark.gpu) for kind in ("no heads", "switched off", "flash with a mask")],
)
def test_what_no_fused_kernel_would_take_is_left_alone(device, kind):
    tensors = [{"no heads": x[0], "five axes": x[None]}.get(kind, x) for x in inputs(device)]
    tensors += [torch.rand(96, 96, device=device) < 0.5] * (kind == "flash with a mask")
    allowed = [SDPBackend.MATH] + [SDPBackend.FLASH_ATTENTION] * (kind != "switched off")
    with sdpa_kernel(allowed):
        with ps.accelerate(), ps.override("bf16"), ps.record() as recording:
            result = attend(*tensors)
        assert torch.equal(result, attend(*tensors))
    assert [(row["precision"], row["passed_on"][:15]) for row in recording.rows] == [("f32_f32", "no fused kernel")]


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_jit_trace_is_not_tied_to_the_sizes():
    query, key, attention = torch.randn(1, 2, 4, 8), torch.randn(1, 2, 16, 8), torch.nn.functional
    with ps.accelerate():
        traced = torch.jit.trace(lambda q, k: attention.scaled_dot_product_attention(q, k, k), (query, key))
    assert torch.equal(traced(key, query), attention.scaled_dot_product_attention(key, query, query))
