"""Writes data/llama.cpp: a random Llama, quantized and split by llama.cpp's programs, which must be on the PATH.

python -m tests.llama_cpp_files
"""

import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

from bench.gguf_writing import model_metadata, model_tensors, write_gguf

FOLDER = Path(__file__).parent / "data/llama.cpp"
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}


def main():
    torch.manual_seed(0)
    settings = {"num_hidden_layers": 1, "vocab_size": 48, "tie_word_embeddings": True, "initializer_range": 0.1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **settings))
    with tempfile.TemporaryDirectory() as scratch:
        whole = write_gguf(Path(scratch, "f32.gguf"), "llama", model_metadata(model.config), model_tensors(model))
        quantized = Path(scratch, "quantized.gguf")
        subprocess.run(["llama-quantize", whole, quantized, "Q4_K_M"], check=True)
        options = ["--split-max-tensors", "4", "--no-tensor-first-split"]
        subprocess.run(["llama-gguf-split", *options, quantized, FOLDER / "Q4_K_M"], check=True)


if __name__ == "__main__":
    main()
