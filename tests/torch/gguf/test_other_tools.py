"""PEFT and accelerate, used as on any model."""

import gc
import weakref

import pytest

import precision_select as ps

torch, _, _, peft, accelerate = map(pytest.importorskip, ("torch", "gguf", "transformers", "peft", "accelerate"))
from precision_select.torch import from_gguf  # noqa: E402

from ...torch_support import both_devices, miss  # noqa: E402
from .models import IDS, original  # noqa: E402


def trained(model, targets):
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM"))
    optimizer, ids, losses = torch.optim.SGD(model.parameters(), lr=0.02), IDS.to(model.device), []
    for _ in range(3):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, [loss.item() for loss in losses]


@both_devices
@pytest.mark.parametrize(
    ("architecture", "settings", "targets"),
    [
        ("llama", {"tie_word_embeddings": True}, "all-linear"),
        ("phi3", {}, ["qkv_proj"]),
        ("mixtral", {"num_local_experts": 4}, ["q_proj", "v_proj"]),
    ],
)
def test_lora_trains_as_on_the_dense_model_and_is_saved(saved, tmp_path, device, architecture, settings, targets):
    dense = original(architecture, **settings)
    path, ids = saved(dense), IDS.to(device)
    base = from_gguf(path, device=device)
    size, weight = base.num_parameters(), base.model.layers[0].self_attn.o_proj.weight
    values = weight.dequantize()
    with ps.override("f32"):
        (ours, losses), (_, expected) = trained(base, targets), trained(dense.to(device), targets)
        assert losses == pytest.approx(expected, rel=1e-4) and losses[-1] < losses[0]
        assert base.num_parameters() - base.num_parameters(only_trainable=True) == size
        assert torch.equal(weight.dequantize(), values)
        ours.save_pretrained(tmp_path / "adapter")
        again = peft.PeftModel.from_pretrained(from_gguf(path, device=device), tmp_path / "adapter")
        assert miss(again(ids).logits, ours(ids).logits) < 1e-6
    with pytest.raises(AttributeError, match="cannot be changed or merged into"):
        ours.merge_and_unload()


@both_devices
def test_lora_in_bf16_with_checkpointing(saved, device):
    base = from_gguf(saved(original()), device=device, dtype=torch.bfloat16).train()
    base.gradient_checkpointing_enable()
    _, losses = trained(base, None)
    assert losses[-1] < losses[0]


def test_asking_for_every_gradient_passes_over_the_weights(saved):
    ours = from_gguf(saved(original())).requires_grad_()
    for parameter in ours.parameters():
        parameter.requires_grad = True
    ours(IDS).logits.sum().backward()
    assert ours.num_parameters(only_trainable=True) == 5 * 64 and ours.model.norm.weight.grad.any()


@both_devices
@pytest.mark.parametrize(
    ("architecture", "settings"), [("llama", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 4})]
)
def test_an_offloaded_weight_is_there_only_while_it_runs(saved, device, architecture, settings):
    path, seen = saved(original(architecture, **settings)), []
    expected = from_gguf(path, device=device).generate(IDS.to(device), max_new_tokens=3)
    ours = accelerate.cpu_offload(from_gguf(path), device)
    held = ours.model.layers[0].self_attn.q_proj.held
    held.register_forward_pre_hook(
        lambda _, given: (lambda w, *rest: seen.append(weakref.ref(w)) or given[0](w, *rest), *given[1:])
    )
    gc.disable()
    try:
        assert torch.equal(ours.generate(IDS.to(device), max_new_tokens=3), expected)
        assert len(seen) == 3 and not any(weight() for weight in seen) and "offloaded" in repr(ours)
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("is_tied", [False, True])
def test_a_model_larger_than_the_card(saved, is_tied):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12, "tie_word_embeddings": is_tied}
    path, ids = saved(original(**sizes)), IDS[:1, :4].cuda()
    expected, ours = from_gguf(path, device="cuda").generate(ids, max_new_tokens=3), from_gguf(path)
    before, room = torch.cuda.memory_allocated(), ours.get_memory_footprint() // 3
    torch.cuda.reset_peak_memory_stats()
    places = accelerate.infer_auto_device_map(ours, {0: room, "cpu": "1GiB"}, ["LlamaDecoderLayer"])
    assert torch.equal(accelerate.dispatch_model(ours, places).generate(ids, max_new_tokens=3), expected)
    assert set(places.values()) == {0, "cpu"} and torch.cuda.max_memory_allocated() - before < room


def test_a_deleted_model_is_freed_at_once(saved):
    ours = from_gguf(saved(original()))
    gc.collect()
    weight = weakref.ref(ours.lm_head.weight)
    del ours
    assert weight() is None
