"""Have a peer quantize a checkpoint, and print the KL of its own model in memory. For check_peers.py.

It runs in the peers' environment. Usage: peer_quantize.py TOOL SCHEME SOURCE OUTPUT TEXT
"""

import copy
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tool, scheme, source, output, text = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(source)
ids = torch.tensor(tokenizer(Path(text).read_text(), add_special_tokens=False).input_ids[: 4 * 512]).view(4, 512)
torch.set_grad_enabled(False)


def load(**options):
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **options).eval()


def log_probs(model):
    return model(ids, use_cache=False).logits.float().log_softmax(-1).flatten(0, 1)


expected = log_probs(load())
if tool == "llm-compressor":
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.utils import load_context

    with load_context(load_mtp=False):
        model = load()
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head", "re:.*router.*"])
    oneshot(model=model, processor=tokenizer, recipe=recipe)
    got = log_probs(model)
    model.save_pretrained(output, save_compressed=True)
else:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = load(experts_implementation="eager")
    mtq.quantize(model, copy.deepcopy(getattr(mtq, scheme)), log_probs)
    mtq.disable_quantizer(model, "*input_quantizer")
    got = log_probs(model)
    export_hf_checkpoint(model, export_dir=output)
print(float(torch.nn.functional.kl_div(got, expected, log_target=True, reduction="batchmean")))
