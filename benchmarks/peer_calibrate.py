"""Have a peer calibrate every linear of a model in NVFP4, weights only. For bench_peer_accuracy.py.

It runs in the peers' environment. Usage: peer_calibrate.py TOOL SETTINGS SOURCE OUTPUT TEXT SAMPLES
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SEQ_LEN = 512


def qad(source, output, tokenizer, ids, start, batch_size=1, layers=1, **settings):
    """Distil after `start`, which is "rtn" or "gptq", `layers` layers at a time. With no epochs, `start` alone."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.qad import QADModifier
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils import load_context

    with load_context(load_mtp=False):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    scheme.weights.observer = settings.pop("observer", "nvfp4_expanded_imatrix")
    first = {"rtn": QuantizationModifier, "gptq": GPTQModifier}[start]
    recipe = [first(config_groups={"all": scheme}, ignore=["lm_head"])]
    recipe += [QADModifier(**settings)] if settings["num_epochs"] else []
    oneshot(
        model=model,
        processor=tokenizer,
        recipe=recipe,
        dataset=Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}),
        num_calibration_samples=len(ids),
        max_seq_length=SEQ_LEN,
        shuffle_calibration_samples=False,
        batch_size=batch_size,
        moe_calibrate_all_experts=False,
        pipeline="sequential",
        sequential_targets_per_subgraph=layers,
    )
    model.save_pretrained(output, save_compressed=True)
    tokenizer.save_pretrained(output)


def autoround(source, output, tokenizer, ids, **settings):
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tuner = AutoRound(
        model,
        tokenizer,
        scheme="NVFP4",
        act_bits=16,
        act_data_type="float",
        dataset=list(ids.split(1)),
        nsamples=len(ids),
        seqlen=SEQ_LEN,
        amp=False,
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
        device_map=0 if torch.cuda.is_available() else "cpu",
        **settings,
    )
    tuner.quantize()
    tuner.save_quantized(output, format="llm_compressor")
    # Its config asks for 4-bit activations even when they were left alone and have no scales.
    config = json.loads(Path(output, "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    Path(output, "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    tool, settings, source, output, text, samples = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(Path(text).read_text(), add_special_tokens=False).input_ids
    ids = torch.tensor(tokens[: int(samples) * SEQ_LEN]).view(-1, SEQ_LEN)
    {"qad": qad, "autoround": autoround}[tool](source, output, tokenizer, ids, **json.loads(settings))
