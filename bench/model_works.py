"""The models of bench/models.py, with random weights, and what is done with each."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
import transformers

# It takes what enters a contestant's blocks, and the model or its compiled form. It returns tensors to be compared.
Step: TypeAlias = Callable[[Callable[[], contextlib.AbstractContextManager[Any]], Any], list[Any]]

LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
}
LLAMA_8B = {**LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
PROMPT, STEPS = 512, 16
DENOISING_TIMES = (999, 749, 499, 249)


class Built(NamedTuple):
    model: Any
    step: Step
    repeats: int = 1  # of the timed unit within a step


def llama(dtype: Any = torch.float32, sizes: dict[str, int] = LLAMA) -> Any:
    return transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=dtype).eval()


def inference(model: Any, *arguments: Any, **keywords: Any) -> Built:
    @torch.inference_mode()
    def step(within: Any, run: Any) -> list[Any]:
        with within():
            return [run(*arguments, **keywords)[0]]

    return Built(model, step)


def prompt(model: Any, *shape: int) -> Built:
    return inference(model, torch.randint(model.config.vocab_size, shape), use_cache=False)


def training(model: Any, *shape: int) -> Built:
    ids = torch.randint(model.config.vocab_size, shape)

    def step(within: Any, run: Any) -> list[Any]:
        with within():
            loss = run(ids, labels=ids, use_cache=False).loss
        return list(torch.autograd.grad(loss, [x for x in model.parameters() if x.requires_grad]))

    return Built(model, step)


def decoding(model: Any) -> Built:
    ids = torch.randint(model.config.vocab_size, (1, PROMPT + STEPS))
    cache_of_prompt = functools.cache(lambda: model(ids[:, :PROMPT]).past_key_values)

    @torch.inference_mode()
    def step(within: Any, run: Any) -> list[Any]:
        cache = cache_of_prompt()
        with within():
            logits = [run(token, past_key_values=cache).logits for token in ids[:, PROMPT:].split(1, dim=1)]
        cache.crop(-STEPS)
        return logits

    return Built(model, step, STEPS)


def gpt2() -> Built:
    return prompt(transformers.GPT2LMHeadModel(transformers.GPT2Config()).eval(), 8, 1024)


def bert() -> Built:
    return inference(transformers.BertModel(transformers.BertConfig()).eval(), torch.randint(30000, (32, 512)))


def vit() -> Built:
    return inference(transformers.ViTModel(transformers.ViTConfig()).eval(), torch.randn(64, 3, 224, 224))


def lora() -> Built:
    import peft

    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return training(peft.get_peft_model(llama(torch.bfloat16), adapters), 8, 512)


def unet() -> Built:
    import diffusers

    latents, text, pooled, sizes = (torch.randn(2, *x).half() for x in ((4, 128, 128), (77, 2048), (1280,), (6,)))
    added = {"text_embeds": pooled, "time_ids": sizes}
    model = diffusers.UNet2DConditionModel(**SDXL).half().eval()

    @torch.inference_mode()
    def step(within: Any, run: Any) -> list[Any]:
        with within():
            return [run(latents, time, text, added_cond_kwargs=added)[0] for time in DENOISING_TIMES]

    return Built(model, step, len(DENOISING_TIMES))
