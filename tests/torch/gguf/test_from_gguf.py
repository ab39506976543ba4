import copy
import io
import json
import runpy
import sys

import numpy as np
import pytest

import precision_select as ps

from ...support import ROOT

torch, gguf, transformers = (pytest.importorskip(name) for name in ("torch", "gguf", "transformers"))
from bench.gguf_architectures import SAMPLES, byte_vocabulary, text_ids, write_sample  # noqa: E402
from bench.gguf_quality import perplexity  # noqa: E402
from bench.gguf_writing import model_tensors, write_gguf  # noqa: E402
from precision_select.torch import from_gguf  # noqa: E402

from ...torch_support import both_devices, miss, needs_torch, precisions  # noqa: E402
from .models import IDS, in_q8_0, logits_miss, original  # noqa: E402


@both_devices
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "rope_theta": 500.0}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32, "rms_norm_eps": 0.1}),
        ("gemma2", {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "attn_logit_softcapping": 3.0}),
        ("gemma3_text", {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("mixtral", {"num_local_experts": 4}),
        (
            "qwen3_moe",
            {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True},
        ),
    ],
)
def test_it_is_the_model_that_was_saved(saved, device, architecture, settings):
    theirs = original(architecture, **settings)
    ours = from_gguf(saved(theirs), device=device)
    assert ours.num_parameters() == theirs.num_parameters() and ours.num_parameters(only_trainable=True) == 0
    assert ours.num_parameters(exclude_embeddings=True) == theirs.num_parameters(exclude_embeddings=True)
    assert type(ours) is type(theirs) and not ours.training and logits_miss(ours, theirs) < 1e-4
    assert (ours.lm_head.weight is ours.model.embed_tokens.weight) == theirs.config.tie_word_embeddings
    assert ours.get_memory_footprint() < 0.3 * theirs.get_memory_footprint()
    assert all(tensor.device.type == device for tensor in (*ours.parameters(), *ours.buffers()))
    with ps.override("f32"):
        generated = ours.generate(IDS[:, :5].to(device), max_new_tokens=6, do_sample=False)
    assert generated.tolist() == theirs.generate(IDS[:, :5], max_new_tokens=6, eos_token_id=None).tolist()


@both_devices
def test_shards_that_llama_cpp_wrote_agree_with_transformers_own_load(tmp_path, device):
    pytest.importorskip("accelerate")
    shards = sorted((ROOT / "tests/data/llama.cpp").glob("*.gguf"))
    ours, metadata = from_gguf(shards[2]).to(device), ps.load_gguf(shards[0], "cpu").metadata
    stored = [tensor for shard in shards for tensor in gguf.GGUFReader(shard).tensors]
    tensors = [(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type)) for tensor in stored]
    write_gguf(tmp_path / "whole.gguf", "llama", {k: v for k, v in metadata.items() if k.startswith("llama.")}, tensors)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="whole.gguf", dtype=torch.float32)
    ids = IDS % 48
    assert miss(ours(ids.to(device)).logits.cpu(), theirs(ids).logits) < (1e-5 if device == "cpu" else 2e-2)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 128}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("scaling", "metadata"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {"scaling.type": "linear", "scaling.factor": 4.0}),
        ({"rope_type": "linear", "factor": 4.0}, {"scale_linear": 4.0}),
        (YARN, YARN_KEYS),
        (
            {**YARN, "attention_factor": 1.5},
            {**YARN_KEYS, "scaling.yarn_attn_factor": 1.5, "scaling.yarn_ext_factor": -1.0},
        ),
        ({**YARN, "attention_factor": 1.5}, {**YARN_KEYS, "scaling.yarn_attn_factor": 3.0, "scaling.attn_factor": 0.5}),
        ({**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}, {**YARN_KEYS, "scaling.yarn_log_multiplier": 0.7}),
        (
            {**YARN, "beta_fast": 8.0, "beta_slow": 4.0},
            {**YARN_KEYS, "scaling.yarn_beta_fast": 8.0, "scaling.yarn_beta_slow": 4.0},
        ),
        ({"rope_type": "linear", "factor": 4.0}, {**YARN_KEYS, "scaling.yarn_ext_factor": 0.0}),
        ({"rope_type": "llama3", **LLAMA_3}, {}),
    ],
)
def test_longer_contexts(saved, scaling, metadata):
    theirs, plain = original(rope_scaling=dict(scaling)), original().model.rotary_emb.inv_freq
    divisors = {} if metadata else {"rope_freqs.weight": (plain / theirs.model.rotary_emb.inv_freq).numpy()}
    assert logits_miss(from_gguf(saved(theirs)), theirs) > 1e-2
    metadata = {f"llama.rope.{key}": value for key, value in metadata.items()}
    assert logits_miss(from_gguf(saved(theirs, metadata, divisors)), theirs) < 1e-4


def test_half_of_yarn_lies_between_it_and_linear_scaling(saved):
    keys = {f"llama.rope.{key}": value for key, value in {**YARN_KEYS, "scaling.yarn_ext_factor": 0.5}.items()}
    whole, none = (
        original(rope_scaling={**YARN, "rope_type": kind}).model.rotary_emb.inv_freq for kind in ("yarn", "linear")
    )
    assert torch.allclose(from_gguf(saved(original(), keys)).model.rotary_emb.inv_freq, (whole + none) / 2)


@both_devices
def test_phi3_turns_by_other_angles_beyond_its_original_context(saved, device):
    factors = {"short_factor": [1.5] * 8, "long_factor": list(map(float, range(1, 9)))}
    scaling = {"rope_type": "longrope", "attention_factor": 1.2, **factors}
    theirs = original("phi3", original_max_position_embeddings=16, rope_scaling=scaling)
    keys = {"phi3.rope.scaling.original_context_length": 16, "phi3.rope.scaling.attn_factor": 1.2}
    tensors = {f"rope_factors_{name[:-7]}.weight": np.float32(values) for name, values in factors.items()}
    ours = from_gguf(saved(theirs, keys, tensors), device=device)
    with ps.override("f32"):
        for length in (16, 17):
            assert miss(ours(IDS[:, :length].to(device)).logits.cpu(), theirs(IDS[:, :length]).logits) < 1e-4
        ids = IDS[:1, :14].to(device)
        cached, afresh = (ours.generate(ids, max_new_tokens=8, use_cache=use).tolist() for use in (True, False))
        static = ours.generate(ids, max_new_tokens=8, cache_implementation="static", disable_compile=True).tolist()
    assert cached == static == afresh


@pytest.mark.parametrize(("architecture", "layers"), [("gemma2", 46), ("gemma3_text", 62)])
def test_only_the_gemma_of_27b_scales_attention_by_its_width(saved, architecture, layers):
    for count, scalar in ((layers, 16), (2, 32)):
        model = from_gguf(saved(original(architecture, head_dim=32, num_hidden_layers=count)))
        assert model.model.layers[0].self_attn.scaling == scalar**-0.5


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * ("27B" in name)) for name in SAMPLES])
def test_the_perplexity_is_llama_cpps(tmp_path, name):
    theirs = json.loads((ROOT / "tests/data/llama.cpp/perplexities.json").read_text())[name]
    ours = perplexity(from_gguf(write_sample(tmp_path / "model.gguf", SAMPLES[name])), text_ids())
    assert ours == pytest.approx(theirs, rel=2e-3 if "27B" in name else 1e-4)


def test_ollamas_names_for_the_bases_of_gemma_3(saved):
    bases = {"full_attention": 5e5, "sliding_attention": 300.0}
    rope = {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()}
    settings = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6}
    theirs = original("gemma3_text", rope_parameters=rope, **settings)
    keys = {"gemma3.rope.freq_base": None, "gemma3.rope.global.freq_base": 5e5, "gemma3.rope.local.freq_base": 300.0}
    assert logits_miss(from_gguf(saved(theirs, keys)), theirs) < 1e-4
    with pytest.raises(ValueError, match=r"global.freq_base must be 10000.0, as gemma3.rope.freq_base is"):
        from_gguf(saved(theirs, {**keys, "gemma3.rope.freq_base": 1e4}))


def test_keys_that_change_nothing_are_no_obstacle(saved):
    keys = {"attention.sliding_window": 512, "logit_scale": 1.0, "attention.clamp_kqv": 0.0, "vision.patch_size": 14}
    theirs = original()
    assert logits_miss(from_gguf(saved(theirs, {f"llama.{key}": x for key, x in keys.items()})), theirs) < 1e-4


@both_devices
def test_type_leaves_the_positions_and_the_experts_scales_alone(saved, device):
    scales = {"blk.0.ffn_down_exps.scale": np.float32([0.3, 1.1, 2.7, 0.9])}
    ours = from_gguf(saved(original("mixtral", num_local_experts=4), tensors=scales), device)
    before = ours(IDS.to(device)).logits
    assert torch.equal(ours.type(torch.float32)(IDS.to(device)).logits, before)
    assert ours.type(torch.bfloat16)(IDS.to(device)).logits.dtype is torch.bfloat16
    assert ours.model.rotary_emb.inv_freq[0] == 1


def test_a_fused_qkv_stays_quantized(saved):
    theirs = original(attention_bias=True)
    parts, changes = dict(model_tensors(theirs, in_q8_0)), {}
    for kind in ("weight", "bias"):
        names = [f"blk.1.attn_{x}.{kind}" for x in "qkv"]
        fused = np.concatenate([parts[name][0] if kind == "weight" else parts[name] for name in names])
        changes.update(
            {**dict.fromkeys(names), f"blk.1.attn_qkv.{kind}": (fused, "q8_0") if kind == "weight" else fused}
        )
    ours = from_gguf(saved(theirs, tensors=changes))
    assert logits_miss(ours, theirs) < 1e-4 and "q8_0" in repr(ours.model.layers[1].self_attn.k_proj.weight)


@both_devices
def test_the_device_and_the_type_can_be_named(saved, device):
    path = saved(original(), stored=lambda name, values: values.astype(np.float16))
    ours = from_gguf(path, device=torch.device(device), dtype=torch.bfloat16)
    assert ours.device.type == device and ours.dtype is next(ours.parameters()).dtype is torch.bfloat16
    assert ours(IDS.to(device)).logits.dtype is torch.bfloat16
    for keywords in ({"device": "tpu"}, {"dtype": torch.int8}, {"dtype": torch.complex64}):
        with pytest.raises((TypeError, ValueError), match=f"{next(iter(keywords))} must be"):
            from_gguf(path, **keywords)


def test_scales_are_applied(saved):
    theirs = original()
    scales = {"blk.0.attn_q.scale": np.float32([0.25]), "blk.0.attn_q.input_scale": np.float32([9])}
    ours = from_gguf(saved(theirs, tensors=scales))
    theirs.model.layers[0].self_attn.q_proj.weight *= 0.25
    assert logits_miss(ours, theirs) < 1e-4


@both_devices
@pytest.mark.parametrize("stored", [in_q8_0, lambda name, values: values.astype(np.float16)])
def test_changing_the_type_changes_only_the_activations(saved, device, stored):
    ours = from_gguf(saved(original(tie_word_embeddings=True), stored=stored))
    values, frequencies = ours.lm_head.weight.dequantize(), ours.model.rotary_emb.inv_freq
    exact = ours(IDS).logits
    logits = ours.to(device, torch.bfloat16)(IDS.to(device)).logits
    assert logits.dtype is ours.dtype is torch.bfloat16 and miss(logits.cpu(), exact) < 0.15
    assert torch.equal(ours.model.rotary_emb.inv_freq.cpu(), frequencies)
    ours.cpu().tie_weights()
    assert torch.equal(ours.lm_head.weight.dequantize(), values)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight


@pytest.mark.gpu
def test_moving_back_frees_the_gpu(saved):
    ours, before = from_gguf(saved(original())), torch.cuda.memory_allocated()
    ours.cuda().model.layers[0].mlp(torch.ones(3, 64, device="cuda"))
    assert torch.cuda.memory_allocated() > before
    ours.cpu()
    assert torch.cuda.memory_allocated() == before


@both_devices
def test_overrides_go_by_module_path(saved, device, observed):
    ours = from_gguf(saved(original())).to(device)
    with ps.override("bf16_f32,*.1.mlp.down_proj=f32"):
        ours(IDS.to(device))
    found = precisions(observed)
    assert len(found) == 15 and found.pop("model.layers.1.mlp.down_proj") == "f32_f32"
    assert set(found.values()) == {"bf16_f32"} and "lm_head" in found


def test_copying_and_saving(saved, tmp_path):
    theirs = original(tie_word_embeddings=True)
    ours, file = from_gguf(path := saved(theirs)), io.BytesIO()
    content = path.read_bytes()
    ours(IDS)
    torch.save(ours, file)
    for other in (copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert logits_miss(other, theirs) < 1e-4 and other.lm_head.weight is other.model.embed_tokens.weight
    for assign in (False, True):
        model = from_gguf(path)
        model.load_state_dict({name: tensor * 0 for name, tensor in model.state_dict().items()}, assign=assign)
        assert not model.lm_head.weight.dequantize().any() and path.read_bytes() == content
    with pytest.raises(RuntimeError, match="keep the GGUF file"):
        ours.save_pretrained(tmp_path)


@both_devices
@needs_torch(2, 10, reason="transformers does not compile whole before that")
def test_it_compiles_whole_and_passes_gradients_on(saved, device):
    theirs = original()
    ours = from_gguf(saved(theirs)).to(device)
    with ps.override("f32"):
        compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")(IDS.to(device), use_cache=False).logits
        assert miss(compiled.cpu(), theirs(IDS).logits) < 1e-4
        inputs = [torch.ones(1, 3, 64).cumsum(2).sin().to(model.device).requires_grad_() for model in (ours, theirs)]
        for model, x in zip((ours, theirs), inputs, strict=True):
            model(inputs_embeds=x).logits.square().sum().backward()
    assert miss(inputs[0].grad.cpu(), inputs[1].grad) < 1e-4


def test_generation_ends_at_any_of_the_files_endings(saved):
    ours = from_gguf(saved(original(), {"tokenizer.ggml.eos_token_id": 3, "tokenizer.ggml.eot_token_id": 9}))
    assert ours.generation_config.eos_token_id == [3, 9]


def test_an_end_of_turn_is_known_by_its_text(saved):
    following = from_gguf(saved(original())).generate(IDS[:1, :3], max_new_tokens=1)[0, -1].item()
    tokens = [b"\xff", *(b"<|im_end|>" if i == following else b"%d" % i for i in range(1, 70))]
    ours = from_gguf(saved(original(), {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0}))
    assert ours.generation_config.eos_token_id == [0, following]


@pytest.mark.parametrize("token", [70, 2**32 - 1])
def test_a_token_outside_the_vocabulary_is_ignored(saved, token):
    keys = {f"tokenizer.ggml.{name}_token_id": token for name in ("padding", "bos", "eos")}
    ours = from_gguf(saved(original(), keys))
    assert ours.config.pad_token_id is None and ours.generate(IDS, max_new_tokens=2).shape == (2, 42)


@both_devices
def test_the_example_chats(saved, device, monkeypatch, capsys):
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant:"
    keys = {**byte_vocabulary(), "tokenizer.chat_template": template, "tokenizer.ggml.token_type": [1] * 257}
    keys["tokenizer.ggml.merges"] *= 2  # transformers would read a list of one as a string
    path, said = saved(original("qwen2", vocab_size=257), keys), {}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
    for way in ((), ("--eager",)):
        monkeypatch.setattr(sys, "argv", ["generate.py", str(path), "--tokens", "6", *way])
        monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n\nAnd then?\n"))
        with ps.override("f32"):
            runpy.run_path(str(ROOT / "examples/generate.py"), run_name="__main__")
        said[way] = capsys.readouterr().out
    assert said[()] == said["--eager",] and len(said[()].strip()) > 6


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture must be llama .*, gemma3 or phi3; got 'mamba'"),
        ({"llama.block_count": None}, {}, "llama.block_count must be one positive number; got None"),
        ({"llama.block_count": 10**9}, {}, "no tensor 'blk.999999999.attn_norm.weight'"),
        ({"llama.attention.head_count_kv": [2, 4]}, {}, "head_count_kv must be one positive number"),
        ({"llama.expert_count": 8}, {}, "llama.expert_used_count must be one positive number"),
        ({"llama.expert_count": 2, "llama.expert_used_count": 3}, {}, "must be at most the number of experts"),
        ({"llama.expert_count": 2, "llama.expert_used_count": 1}, {}, "no tensor 'blk.0.ffn_gate_inp.weight'"),
        ({"llama.attention.head_count": 3}, {}, "(cannot build a model|has the shape)"),
        ({}, {"blk.0.attn_qkv.weight": np.ones((128, 64), "f")}, "both 'blk.0.attn_qkv.weight' and"),
        ({"llama.rope.dimension_count": 8}, {}, "rope.dimension_count must be 16"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "must be none, linear or yarn"),
        ({"llama.rope.scaling.alpha": 2.0}, {}, "scaling.alpha must be absent"),
        ({"llama.attention.scale": 0.5}, {}, "llama.attention.scale must be absent"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "llama.final_logit_softcapping must be absent"),
        ({"llama.attention.sliding_window": 8}, {}, "llama.attention.sliding_window must be absent"),
        ({"llama.rope.global.freq_base": 1e6}, {}, "llama.rope.global.freq_base must be absent"),
        ({"llama.not_yet_invented": [1, 2]}, {}, "llama.not_yet_invented must be absent"),
        ({"llama.feed_forward_length": 32}, {}, r"'blk.0.ffn_gate.weight' has the shape \(96, 64\), but .*\(32, 64\)"),
        ({}, {"blk.1.ffn_up.weight": None}, "no tensor 'blk.1.ffn_up.weight'"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(16, "f")}, "no place for its tensor 'blk.0.attn_q_norm.weight'"),
    ],
)
def test_what_the_model_would_get_wrong_is_refused(saved, metadata, tensors, message):
    with pytest.raises(ValueError, match=f"model.gguf: .*{message}"):
        from_gguf(saved(original(), metadata, tensors))
