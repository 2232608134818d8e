"""Have a peer calibrate every linear of a model, weights only, in NVFP4 or in formats of its choice.

For bench_peer_accuracy.py. It runs in the peers' environment.
Usage: peer_calibrate.py TOOL SETTINGS SOURCE OUTPUT TEXT SAMPLES
"""

import json
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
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


def tuned(source, tokenizer, ids, **settings):
    from auto_round import AutoRound

    tuner = AutoRound(
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32),
        tokenizer,
        nsamples=len(ids),
        seqlen=SEQ_LEN,
        amp=False,
        enable_torch_compile=False,
        low_cpu_mem_usage=False,
        device_map=0 if torch.cuda.is_available() else "cpu",
        **settings,
    )
    return tuner, *tuner.quantize()


def autoround(source, output, tokenizer, ids, **settings):
    weights_only = {"scheme": "NVFP4", "act_bits": 16, "act_data_type": "float"}
    tuner, *_ = tuned(source, tokenizer, ids, dataset=list(ids.split(1)), **weights_only, **settings)
    tuner.save_quantized(output, format="llm_compressor")
    # Its config asks for 4-bit activations even when they were left alone and have no scales.
    config = json.loads(Path(output, "config.json").read_text())
    config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = None
    Path(output, "config.json").write_text(json.dumps(config))


def save_decoded(source, output, matrices):
    """Write the source with these matrices in float32, and in stored.json what they take when packed.

    Each comes with its format's name, and its bits for a weight with the scales.
    """
    shutil.copytree(source, output, copy_function=shutil.copyfile, dirs_exist_ok=True)
    Path(output).chmod(0o755)
    stored = {}
    for path in Path(source).glob("*.safetensors"):
        tensors = load_file(path)
        for name in sorted(tensors.keys() & matrices.keys()):
            weight, label, bits = matrices[name]
            tensors[name], stored[name] = weight.detach().float().cpu().clone(), round(weight.numel() * bits / 8)
            print(name, label)
        save_file(tensors, Path(output, path.name), {"format": "pt"})
    if missing := matrices.keys() - stored.keys():
        sys.exit(f"The source has no {sorted(missing)}")
    Path(output, "stored.json").write_text(json.dumps(stored))


def autoscheme(source, output, tokenizer, ids, bits, **settings):
    """Choose among our widths and groups, and tune. Zero points are all alike: not counted."""
    from auto_round import AutoScheme
    from auto_round.calib_dataset import register_dataset
    from datasets import Dataset

    rows = {"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()}
    register_dataset("our-tokens")(lambda **_: Dataset.from_dict(rows))  # AutoScheme takes only a name
    options = [f"W{width}A16{group}" for width in (2, 3, 4, 5, 6, 8) for group in ("", "G64", "G32")]
    in_memory = {"low_gpu_mem_usage": False, "low_cpu_mem_usage": False}
    scheme = AutoScheme(bits, options, nsamples=len(ids), seqlen=SEQ_LEN, batch_size=4, **in_memory)
    _, model, chosen = tuned(source, tokenizer, ids, scheme=scheme, dataset="our-tokens", **settings)
    sizes = {name: (x["bits"], x["group_size"]) for name, x in chosen.items() if x["bits"] < 16}
    matrices = {
        f"{name}.weight": (model.get_submodule(name).weight, f"int{width}-g{group}", width + 16 / group)
        for name, (width, group) in sizes.items()
    }
    save_decoded(source, output, matrices)


def nvfp4_without_cuda(inputs, block_size, amax, *_):
    """modelopt simulates NVFP4 only on a GPU. On a CPU, the encoder and decoder of its export stand in."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    scale = amax.float().amax() / (6 * 448)
    packed, groups, _ = NVFP4QTensor.quantize(inputs, block_size, weights_scaling_factor_2=scale)
    return packed.dequantize(scale=groups, double_scale=scale, block_sizes={-1: block_size})


def autoquantize(source, output, _, ids, bits, method, awq=False):
    """Choose among the formats that it exports, or none, and then run its GPTQ, with `awq` after its AWQ.

    AWQ's scales of the inputs are folded into the decoded weights, and their bytes are not counted.
    """
    import modelopt.torch.quantization as mtq

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        mtq.tensor_quant._dynamic_block_quantize_forward = nvfp4_without_cuda
    # By `num_bits`: the name, the bits with the scales, and the rest of the quantizer's settings
    formats = {
        4: ("int4-g128", 4.125, {"block_sizes": {-1: 128, "type": "static"}}),
        (2, 1): ("nvfp4", 4.5, {"block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}),
        (4, 3): ("fp8", 8, {"axis": 0}),
        8: ("int8", 8, {"axis": 0}),
    }

    def config(num_bits, label, cost, rest):
        weights = {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": num_bits, **rest}}
        entries = [{"quantizer_name": "*", "enable": False}, weights]
        return {"quant_cfg": entries, "algorithm": "max", "effective_bits": cost}, label

    def load():
        options = {"dtype": torch.float32, "experts_implementation": "eager"}
        return AutoModelForCausalLM.from_pretrained(source, **options).to(device).eval()

    def forward(model, batch):
        result = model(batch, labels=batch, use_cache=False)
        return result if method == "gradient" else result.logits

    def calibrate(model):
        for batch in batches:
            model(batch, use_cache=False)

    batches = ids.to(device).split(4)
    _, state = mtq.auto_quantize(
        load(),
        {"effective_bits": bits, "cost": {"excluded_module_name_patterns": ["*lm_head*"]}},
        [config(key, *x) for key, x in formats.items()],
        batches,
        forward,
        loss_func=(lambda result, _: result.loss) if method == "gradient" else None,
        disabled_layers=["*lm_head*"],
        num_calib_steps=1,  # a weight's largest value needs no data
        num_score_steps=len(batches),
        method=method,
        verbose=True,
    )
    gptq = {"method": "gptq", "layerwise": {"enable": True}}
    chosen = mtq.get_auto_quantize_config(state, algorithm=["awq_lite", gptq] if awq else gptq)
    matrices = {}

    def add(names, weight, quantizer, input_scale=None):
        if quantizer.is_enabled:
            decoded = quantizer(weight) * (1 if input_scale is None else input_scale)
            for name, part in zip(names, decoded.chunk(len(names)), strict=True):
                matrices[f"{name}.weight"] = part, *formats[quantizer.num_bits][:2]

    with torch.no_grad():
        for name, x in mtq.quantize(load(), chosen, calibrate).named_modules():
            if hasattr(x, "weight_quantizer"):
                add([name], x.weight, x.weight_quantizer, x.input_quantizer.pre_quant_scale)
            for index, quantizer in enumerate(getattr(x, "gate_up_proj_weight_quantizers", [])):
                gate, up, down = (f"{name}.{index}.{part}_proj" for part in ("gate", "up", "down"))
                add([gate, up], x.gate_up_proj[index], quantizer)
                add([down], x.down_proj[index], x.down_proj_weight_quantizers[index])
    save_decoded(source, output, matrices)


if __name__ == "__main__":
    tool, settings, source, output, text, samples = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = tokenizer(Path(text).read_text(), add_special_tokens=False).input_ids
    ids = torch.tensor(tokens[: int(samples) * SEQ_LEN]).view(-1, SEQ_LEN)
    tools = {"qad": qad, "autoround": autoround, "autoscheme": autoscheme, "autoquantize": autoquantize}
    tools[tool](source, output, tokenizer, ids, **json.loads(settings))
