"""Whole models under `ps.accelerate`."""

import copy

import pytest

import precision_select as ps

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from ...torch_support import both_devices, counting_graphs, gradients, miss, needs_torch, precisions  # noqa: E402

pytestmark = needs_torch(2, 10, reason="transformers takes other paths before that, and does not compile whole")

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 128}
DECODER = {**SIZES, "intermediate_size": 128, "num_key_value_heads": 2}
MODELS = {
    "GPT2": ("GPT2LMHeadModel", SIZES),
    "Llama": ("LlamaForCausalLM", DECODER),
    "Mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 2}),
    "T5": ("T5ForConditionalGeneration", {**SIZES, "num_layers": 2, "d_ff": 128, "feed_forward_proj": "gated-gelu"}),
    "ViT": ("ViTForImageClassification", {**SIZES, "intermediate_size": 256, "image_size": 16, "patch_size": 4}),
}

# Fused attention is seen by its inputs' type instead.
KERNELS = ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
UNCOUNTED = {getattr(torch.ops.aten, f"_scaled_dot_product_{name}"): lambda *_, **__: 0 for name in KERNELS}


def build(name, device="cpu", **settings):
    """A model, and what gives the logits of it or of a form of it."""
    kind, sizes = MODELS[name]
    model = getattr(transformers, kind)(getattr(transformers, f"{name}Config")(**sizes, **settings)).to(device).eval()
    ids = torch.randint(128, (2, 24), device=device)
    inputs = {"input_ids": ids, "use_cache": False, **({"decoder_input_ids": ids} if name == "T5" else {})}
    inputs = {"pixel_values": torch.randn(2, 3, 16, 16, device=device)} if name == "ViT" else inputs
    return model, lambda model: model(**inputs).logits


class AttentionTypes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        if "scaled_dot_product" in str(function):
            self.seen.add(arguments[0].dtype)
        return function(*arguments, **keywords or {})


@both_devices
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_nearly_all_arithmetic_is_ours(device, name, attention):
    model, logits = build(name, device, attn_implementation=attention)
    with torch.no_grad(), ps.accelerate(model), ps.override("bf16"):
        with FlopCounterMode(display=False, custom_mapping=UNCOUNTED) as counter, AttentionTypes() as attended:
            counted = logits(model)
        result = logits(model)
    counts = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
    assert counts["precision_select.product"] > 0.95 * sum(counts.values())
    assert attended.seen <= {torch.bfloat16}
    assert miss(counted, result) < 1e-3 and 1e-4 < miss(result, logits(model)) < 2e-2


@both_devices
@pytest.mark.parametrize("card", ["h100", "rtx4090"])
@pytest.mark.parametrize("name", MODELS)
def test_training_is_nearer_to_float64_than_under_autocast(device, name, card):
    model, logits = build(name, device, **({"experts_implementation": "eager"} if name == "Mixtral" else {}))
    wide = copy.deepcopy(model).double()
    upstream = torch.randn_like(logits(model)) * 1e-6
    exact = gradients((logits(wide) * upstream).sum(), wide)
    with ps.accelerate(model), ps.override("class", gpu=card):
        ours = (logits(model) * upstream).sum()
    with torch.autocast(device, torch.bfloat16):
        theirs = (logits(model) * upstream).sum()
    assert 1e-4 < miss(gradients(ours, model), exact) < miss(gradients(theirs, model), exact)


def test_names_and_floors_in_a_mixture_of_experts(observed):
    model, logits = build("Mixtral")
    with ps.accelerate(model), ps.override("f16"):
        logits(model).sum().backward()
    chosen = {op.removeprefix("model.layers.1."): precision for op, precision in precisions(observed).items()}
    wanted = {"mlp.gate": "f32_f32", "mlp.experts": "f16_f16", "mlp.experts.gradient": "bf16_f32"}
    wanted |= {"self_attn.q_proj": "f16_f16", "self_attn.attention": "f32_f32", "lm_head": "bf16_f32"}
    assert {op: chosen[op] for op in wanted} == wanted


@both_devices
def test_grouped_experts_and_their_gradients(device):
    x, experts = (torch.randn(shape, device=device, requires_grad=True) for shape in ((40, 32), (3, 32, 16)))
    with ps.accelerate(), ps.override("bf16"):
        result = torch.nn.functional.grouped_mm(
            x, experts, offs=torch.tensor([24, 24, 40], dtype=torch.int32, device=device)
        )
    exact = torch.cat([x[:24].double() @ experts[0].double(), x[24:].double() @ experts[2].double()])
    found, wanted = (torch.autograd.grad(y.square().sum(), (x, experts)) for y in (result, exact))
    assert 1e-4 < miss(result, exact) < 5e-3 and max(map(miss, found, wanted)) < 1e-2


@both_devices
@pytest.mark.parametrize("rules", ["bf16", "f16"])
@pytest.mark.parametrize("name", ["GPT2", "Llama", "T5", "ViT"])
@pytest.mark.slow
def test_a_model_compiles_to_one_graph(device, name, rules, observed):
    if device == "cpu" and (rules == "f16") != (name == "T5"):
        pytest.skip("tracing is slow, so the host takes one precision for each model")
    (model, logits), graphs = build(name, device), []
    compiled = torch.compile(model, fullgraph=True, backend=counting_graphs(graphs))
    with ps.accelerate(model), ps.override(rules):
        expected = gradients(logits(model).square().sum(), model)
    names = {op: precision for op, precision in precisions(observed).items() if not op.endswith(".attention")}
    for _ in range(2):
        observed.clear()
        with ps.accelerate(model), ps.override(rules):
            loss = logits(compiled).square().sum()
        assert miss(gradients(loss, model), expected) < 5e-3
    assert len(graphs) == 1 and names.items() <= precisions(observed).items()


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "compiled"])
def test_a_model_with_checkpointing(how, observed):
    model, logits = build("GPT2", resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    found = []
    for checkpoints in (False, True):
        if checkpoints:
            model.train().gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        run = torch.compile(model, fullgraph=True, backend="aot_eager") if checkpoints and how == "compiled" else model
        with ps.accelerate(model), ps.override("bf16,h.1.attn.*=f16,*.c_fc=tf32"):
            loss = logits(run).square().sum()
        model.zero_grad()
        loss.backward()
        found.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert miss(*found) < (5e-3 if how == "compiled" else 1e-6)
    assert len({(seen.op, seen.decision.precision) for seen in observed}) == len(precisions(observed))


@both_devices
def test_activations_beyond_fp16_stay_right(device):
    model, logits = build("T5", device)
    for name, weight in model.named_parameters():
        weight.data *= 1e5 if name.endswith(("wo.weight", "o.weight")) else 1
    with torch.no_grad():
        with torch.autocast(device, torch.float16):
            plain = logits(model)
        with ps.accelerate(model), ps.override("f16"):
            guarded = logits(model)
        assert miss(guarded, logits(model)) < 1e-2 and not miss(plain, logits(model)) < 0.1


def test_multi_head_attention_that_returns_its_weights(observed):
    model, x = torch.nn.Sequential(torch.nn.MultiheadAttention(32, 4)), torch.randn(16, 2, 32)
    with ps.accelerate(model), ps.override("f16"):
        model[0](x, x, x)
    assert [(seen.op, seen.decision.precision) for seen in observed][1:3] == [("0.attention", "bf16_f32")] * 2


def test_pefts_and_accelerates_wrappers(observed):
    peft, hooks = pytest.importorskip("peft"), pytest.importorskip("accelerate.hooks")
    model, logits = build("Llama")
    hooks.attach_align_device_hook(model, execution_device="cpu")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"]))
    with ps.accelerate(model), ps.override("bf16,*.down_proj=f32"):
        logits(model).sum().backward()
    chosen = {op.removeprefix("base_model.model.model.layers.1."): p for op, p in precisions(observed).items()}
    assert chosen["self_attn.q_proj.lora_A.default.gradient"] == chosen["mlp.up_proj"] == "bf16_f32"
    assert chosen["mlp.down_proj.base_layer"] == "f32_f32"


@both_devices
def test_generation_with_padding(device):
    model, _ = build("Llama", device, pad_token_id=0, initializer_range=0.2)
    ids = torch.randint(1, 128, (2, 12), device=device)
    ids[0, :5] = 0
    with ps.accelerate(model), ps.override("f16_f32"):
        tokens = model.generate(ids, attention_mask=ids != 0, max_new_tokens=4)
    assert torch.equal(tokens, model.generate(ids, attention_mask=ids != 0, max_new_tokens=4))


@both_devices
def test_fp8_reaches_only_the_layers(device):
    model, logits = build("Llama", device)
    with ps.accelerate(model), ps.override("*_proj=force:fp8,*.gradient=fp8" if device == "cuda" else "fp8"):
        with ps.record() as recording:
            (found := logits(model)).sum().backward()
        assert miss(found, logits(model)) < 1e-6
    assert {row["op"].rpartition("_")[2] for row in recording.rows if row["precision"] == "f8_f32"} == {"proj"}
    assert 1e-3 < miss(found, logits(model)) < 0.1


def test_where_fp8_gives_way_a_small_layer_stays_pytorchs():
    layer, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
    with ps.accelerate(layer), ps.override("fp8", gpu="H100"), ps.record() as recording:
        found = layer(x)
    assert torch.equal(found, layer(x)) and recording.rows[0]["passed_on"] == "we would gain no time"
