"""Chat with the model in a GGUF file, whose weights stay quantized. Needs torch, transformers and gguf."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer, TextStreamer

from precision_select.torch import from_gguf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a GGUF file, or the first of its shards")
    parser.add_argument("prompt", nargs="?", help="without one, each line of the input is a turn of one chat")
    parser.add_argument("--tokens", type=int, default=256, help="the most in one answer")
    parser.add_argument("--eager", action="store_true", help="do not compile: it starts sooner, and runs slower")
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    has_bf16 = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    model = from_gguf(options.file, device=device, dtype=torch.bfloat16 if has_bf16 else torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.file.parent, gguf_file=options.file.name)
    # On a GPU, a static cache has `generate` put each step through torch.compile and a CUDA graph.
    settings = {} if options.eager else {"cache_implementation": "static"}

    chat = []
    for text in [options.prompt] if options.prompt else filter(None, map(str.strip, sys.stdin)):
        chat.append({"role": "user", "content": text})
        if tokenizer.chat_template:
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        else:  # a base model continues the text
            prompt = tokenizer(text, return_tensors="pt")
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        ids = model.generate(**prompt.to(device), max_new_tokens=options.tokens, streamer=streamer, **settings)
        answer = tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": answer})


if __name__ == "__main__":
    main()
