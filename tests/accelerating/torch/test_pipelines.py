"""Pipelines, layers that are compiled one by one, and sharded models."""

from types import SimpleNamespace

import pytest

import precision_select as ps

torch = pytest.importorskip("torch")
from ...support import run_python  # noqa: E402
from ...torch_support import both_devices, counting_graphs, miss, needs_torch  # noqa: E402


class Stage(torch.nn.Module):
    def __init__(self, *names):
        super().__init__()
        for name in names:
            self.add_module(name, torch.nn.Linear(16, 16))

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


def rows_of(recording):
    return {row["op"]: row["precision"] for row in recording.rows}


def test_components_name_the_modules_and_floors_are_read_without_them():
    parts = {"router": Stage("up"), "unet": Stage("proj_out", "router"), "head": torch.nn.Linear(16, 16)}
    pipe, x = SimpleNamespace(components={**parts, "scheduler": object(), "vae": None}), torch.randn(8, 16)
    with ps.accelerate(pipe), ps.override("class", gpu="RTX 4090"), ps.record() as recording:
        sum(part(x) for part in parts.values()).sum().backward()
    forward = {"router.up": "f16_f16", "unet.proj_out": "bf16_f32", "unet.router": "f32_f32", "head": "f16_f16"}
    gradients = {f"{op}.gradient": "bf16_f32" for op in forward if op != "unet.router"}  # that one is PyTorch's
    assert rows_of(recording) == forward | gradients


def test_a_pipeline_with_a_model():
    pipe = SimpleNamespace(model=Stage("up", "decoder"))
    with ps.accelerate(pipe), ps.override("class,model.up=f32", gpu="RTX 4090"), ps.record() as recording:
        pipe.model(torch.randn(8, 16))
    assert rows_of(recording) == {"model.up": "f32_f32", "model.decoder": "bf16_f32"}


@pytest.mark.parametrize("pipe", [SimpleNamespace(components={"scheduler": 1}), SimpleNamespace(model="gpt2"), "gpt2"])
def test_an_object_without_modules_is_refused(pipe):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or None, or a pipeline"):
        ps.accelerate(pipe)


def compiled_in_place(count, graphs):
    model = torch.nn.Sequential(*(Stage("up", "down") for _ in range(count)))
    backend = counting_graphs(graphs)
    for layer in model:
        layer.compile(fullgraph=True, backend=backend)
    return model


@pytest.mark.parametrize(("rules", "count"), [("bf16", 1), ("bf16,3.down=f32,7.down=f32", 2)])
def test_layers_under_the_same_rules_share_a_graph_and_keep_their_names(rules, count):
    model = compiled_in_place(12, graphs := [])
    with torch.no_grad(), ps.accelerate(model), ps.override(rules), ps.record() as recording:
        model(torch.randn(8, 16))
    names = {f"{layer}.{name}" for layer in range(12) for name in ("up", "down")}
    assert rows_of(recording) == {op: "bf16_f32" for op in names if f",{op}=" not in rules} and len(graphs) == count


def test_recorded_gradients_have_their_own_layers_names():
    model, x = compiled_in_place(3, graphs := []), torch.randn(8, 16, requires_grad=True)
    with ps.accelerate(model), ps.override("bf16"):
        model(x).sum().backward()
        assert len(graphs) == 1
        with ps.record() as recording:
            model(x).sum().backward()
    assert {op for op in rows_of(recording) if "up.gradient" in op} == {f"{layer}.up.gradient" for layer in range(3)}


def test_a_compiled_function_that_is_given_each_layer_follows_its_rules():
    apply = torch.compile(lambda layer, x: layer(x), fullgraph=True, backend="aot_eager")
    kind = type("Model", (Stage,), {"forward": lambda self, x: [apply(layer, x) for layer in self.children()]})
    model, x = kind("first", "second"), torch.randn(8, 16)
    with torch.no_grad(), ps.accelerate(model), ps.override("bf16,second=f32"):
        first, second = model(x)
    assert miss(first, model.first(x)) > 1e-4 and miss(second, model.second(x)) < 1e-6


@both_devices
@pytest.mark.slow
def test_diffusers_compiles_a_repeated_block_once(device):
    diffusers, graphs = pytest.importorskip("diffusers"), []
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    flux = diffusers.FluxTransformer2DModel(
        in_channels=8, num_layers=1, num_single_layers=10, axes_dims_rope=(4, 4, 8), **sizes
    ).to(device)
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), *[None] * 5, flux)
    pipe.set_progress_bar_config(disable=True)
    shapes = {"prompt_embeds": (1, 8, 32), "pooled_prompt_embeds": (1, 32), "latents": (1, 16, 8)}
    given = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}

    def image():
        return pipe(**given, height=64, width=64, num_inference_steps=2, output_type="latent").images

    flux.compile_repeated_blocks(fullgraph=True, backend=counting_graphs(graphs))
    exact, without_us = image(), len(graphs)
    with ps.accelerate(pipe), ps.override("bf16"):
        assert 1e-5 < miss(image(), exact) < 2e-2 and without_us < len(graphs) <= 2 * without_us < 10
        with ps.record() as recording:
            image()
    assert "transformer.single_transformer_blocks.9.attn.to_q" in rows_of(recording)


@both_devices
@pytest.mark.slow
@needs_torch(2, 10, reason="older versions shard only on a GPU")
def test_fsdp2(device):
    code = f"""
import copy, torch, precision_select as ps
from torch.distributed.fsdp import fully_shard
store = torch.distributed.HashStore()
torch.distributed.init_process_group({"nccl" if device == "cuda" else "gloo"!r}, store=store, rank=0, world_size=1)
mesh = torch.distributed.init_device_mesh({device!r}, (1,))
layers = torch.nn.Linear(64, 96), torch.nn.Tanh(), torch.nn.Linear(96, 64, bias=False)
plain = torch.nn.Sequential(*layers).to({device!r})
x = torch.randn(128, 64, device={device!r}, requires_grad=True)
for rules in ("bf16", "f16_f16", "tf32"):
    sharded, whole = copy.deepcopy(plain), copy.deepcopy(plain)
    for part in (sharded[0], sharded[2], sharded):
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    found = []
    for model in (sharded, whole):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            with ps.accelerate(model), ps.override(rules):
                model(x).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()
        with ps.accelerate(model), ps.override(rules), ps.record() as recording:
            found.append(model(x))
        assert {{row["op"] for row in recording.rows if not row["passed_on"]}} == {{"0", "2"}}
    print(torch.equal(*found) and not torch.equal(found[1], whole(x)))
"""
    assert run_python(code).split() == ["True"] * 3
