"""Checks the transformers patch on a pretrained model, which may be too large for the tests.

python tools/real_models.py ibm-granite/granite-3.1-1b-a400m-instruct
python tools/real_models.py HuggingFaceTB/SmolLM2-135M-Instruct --perplexity
"""

import argparse
import copy
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tvm_kernels as tk

PROMPTS = ["The capital of France is", "Write a Python function that reverses a string.\n"]
FORMATS = (None, "float8_e4m3fn", "int8", "int4", "mxfp4")
WINDOWS, WINDOW = 8, 512


def compare_greedy_text(model: Any, tokenizer: Any) -> None:
    batch = tokenizer(PROMPTS, return_tensors="pt", padding=True).to(model.device)
    before = model.generate(**batch, max_new_tokens=32, do_sample=False)
    with tk.integrations.transformers.patch(model) as patch:
        after = model.generate(**batch, max_new_tokens=32, do_sample=False)
    print(patch, *tokenizer.batch_decode(after, skip_special_tokens=True), sep="\n")
    if not torch.equal(after, before):
        raise SystemExit(f"Unpatched, it wrote {tokenizer.batch_decode(before)}")
    print("The same text as unpatched.")


def print_perplexities(model: Any, tokenizer: Any) -> None:
    """On the start of a chapter of the language reference, which comes with Python."""
    tokens = tokenizer(topics["specialnames"], return_tensors="pt", verbose=False).input_ids
    windows = tokens[0, : WINDOWS * WINDOW].view(WINDOWS, 1, WINDOW).to(model.device)
    for format in FORMATS:
        twin = copy.deepcopy(model)
        tk.integrations.transformers.patch(twin, quantize=format)
        losses = torch.stack([twin(window, labels=window).loss for window in windows])
        print(f"{format or 'unquantised':14} {losses.mean().exp():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--perplexity", action="store_true", help="under each weight format")
    options = parser.parse_args()
    loaded = AutoModelForCausalLM.from_pretrained(options.name, dtype=torch.float32)
    pair = (
        loaded.to(options.device),
        AutoTokenizer.from_pretrained(options.name, padding_side="left"),
    )
    with torch.no_grad():
        compare_greedy_text(*pair)
        if options.perplexity:
            print_perplexities(*pair)
