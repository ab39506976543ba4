"""Continue a text with the model in a GGUF file, whose weights stay quantized. Needs torch, transformers and gguf."""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer, TextStreamer

from precision_select.torch import from_gguf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a GGUF file, or the first of its shards")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()

    model = from_gguf(options.file).to("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = AutoTokenizer.from_pretrained(options.file.parent, gguf_file=options.file.name)
    prompt = tokenizer(options.prompt, return_tensors="pt").to(model.device)
    model.generate(**prompt, max_new_tokens=options.tokens, streamer=TextStreamer(tokenizer))


if __name__ == "__main__":
    main()
