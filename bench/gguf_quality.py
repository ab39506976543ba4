"""SmolLM2-135M as llama.cpp quantizes and splits it: the perplexity of `from_gguf` beside two other readers'.

llama.cpp's programs must be on the PATH. It needs no GPU, and uses one if there is one.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import precision_select as ps
from precision_select.torch import from_gguf

from .gguf_writing import model_metadata, model_tensors, vocabulary_metadata, write_gguf
from .tables import print_table

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).parents[1] / "examples/sample_text.txt"
FORMATS, CONTEXT = ("Q8_0", "Q4_K_M", "IQ3_S"), 256


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def make_files(folder: Path) -> None:
    model, tokenizer = (
        kind.from_pretrained(MODEL) for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    metadata = {**model_metadata(model.config), **vocabulary_metadata(tokenizer, "smollm")}
    whole = write_gguf(folder / "F32.gguf", "llama", metadata, model_tensors(model))
    for format in FORMATS:
        run("llama-quantize", whole, folder / f"{format}.gguf", format)
        run("llama-gguf-split", "--split-max-tensors", 100, folder / f"{format}.gguf", folder / format)


@torch.inference_mode()
def perplexity(model: Any, ids: Any) -> float:
    """As llama-perplexity counts: in whole chunks, of which only the second half is predicted."""
    chunks = ids[: len(ids) // CONTEXT * CONTEXT].reshape(-1, CONTEXT).to(model.device)
    logits, following = model(chunks).logits[:, CONTEXT // 2 : -1], chunks[:, CONTEXT // 2 + 1 :]
    return float(torch.nn.functional.cross_entropy(logits.double().flatten(0, 1), following.flatten()).exp())


def rows(folder: Path) -> Iterator[list[Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ids = tokenizer(TEXT.read_text(encoding="utf-8"), return_tensors="pt").input_ids[0]
    for format in FORMATS:
        first, *_, last = sorted(folder.glob(f"{format}-*.gguf"))
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, gguf_file=f"{format}.gguf", dtype="float32")
        ours = from_gguf(last).to("cuda" if torch.cuda.is_available() else "cpu")
        found = [perplexity(theirs, ids), perplexity(ours, ids)]
        for card in ("rtx4090", "h100"):
            with ps.override(gpu=card):
                found.append(perplexity(ours, ids))
        report = run("llama-perplexity", "--model", first, "--file", TEXT, "--ctx-size", CONTEXT)
        yield [format, *(f"{value:.3f}" for value in found), re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the GGUF files are written")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    make_files(folder)
    header = [
        "Format",
        "transformers, dequantized",
        "`from_gguf`",
        "as on an RTX 4090",
        "as on an H100",
        "llama-perplexity",
    ]
    print_table(f"{MODEL}, perplexity", header, rows(folder))


if __name__ == "__main__":
    main()
