"""Have llm-compressor's REAP prune a model. For bench_pruning.py.

It runs in the peers' environment. Usage: peer_prune.py OUTPUT SOURCE SHARE LAYERS TEXT SAMPLES SEQ_LEN
LAYERS are scored at once. With 1, each layer is scored on the outputs of the pruned ones before it.
"""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.pruning.reap import REAPPruningModifier
from llmcompressor.utils import load_context
from transformers import AutoModelForCausalLM, AutoTokenizer

if __name__ == "__main__":
    output, source, share, layers, text, samples, length = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(Path(text).read_text(), add_special_tokens=False).input_ids
    ids = torch.tensor(tokens[: int(samples) * int(length)]).view(int(samples), -1)
    with load_context(load_mtp=False):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=[REAPPruningModifier(sparsity=float(share))],
        dataset=Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}),
        num_calibration_samples=len(ids),
        max_seq_length=int(length),
        shuffle_calibration_samples=False,
        batch_size=4,
        moe_calibrate_all_experts=False,
        pipeline="sequential",
        sequential_targets_per_subgraph=int(layers),
    )
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)
