"""Judges that share no code with mlaquant."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.helpers.toys import json_of, tensors_of

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def decode_nvfp4(codes, scales, global_scale):
    nibbles = torch.stack([codes % 16, codes // 16], -1).flatten(1).long()
    values = E2M1[nibbles % 8] * (1 - 2 * (nibbles // 8))
    return values * scales.double().repeat_interleave(16, 1) * global_scale


def decode_int4(words, scales):
    values = torch.stack([(words >> shift) & 15 for shift in range(0, 32, 4)], -1).flatten(1) - 8
    return values * scales.double().repeat_interleave(values.shape[1] // scales.shape[1], 1)


def decode_integers(words, scales, columns):
    """Of any width, bit by bit."""
    bits = 32 * words.shape[1] // columns
    stream = (words[..., None] >> torch.arange(32) & 1).view(len(words), columns, bits)
    values = (stream << torch.arange(bits)).sum(-1) - 2 ** (bits - 1)
    return values * scales.double().repeat_interleave(columns // scales.shape[1], 1)


def decode_fp8(codes, scales):
    spread = scales.double().repeat_interleave(128, 0).repeat_interleave(128, 1)
    return codes.view(torch.float8_e4m3fn).double() * spread[: len(codes)]


def decoded(folder):
    """Each quantized module's float64 matrix."""
    tensors, result = tensors_of(folder), {}
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        parts = {name.rpartition(".")[2]: x for name, x in tensors.items() if name.startswith(module + ".")}
        scales = parts["weight_scale"]
        if "weight_scale_2" in parts:
            result[module] = decode_nvfp4(parts["weight"], scales, parts["weight_scale_2"].double())
        elif "weight_global_scale" in parts:
            result[module] = decode_nvfp4(parts["weight_packed"], scales, 1 / parts["weight_global_scale"].double())
        elif "weight" in parts:
            result[module] = decode_fp8(parts["weight"], scales)
        else:
            result[module] = decode_integers(parts["weight_packed"], scales, int(parts["weight_shape"][1]))
    return result


def whole_model(folder, dtype=torch.float32):
    """The model as transformers loads it, with the engines' epsilon in MLA's latent norms."""
    fields = json_of(folder / "config.json")
    config = AutoConfig.for_model(fields.pop("model_type").replace("kimi_k2", "deepseek_v3"), **fields)
    model, report = AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = config.rms_norm_eps
    return model.eval().requires_grad_(False)


def with_weights(model, matrices):
    """Put per-expert and other matrices into a loaded model."""
    parameters = dict(model.named_parameters())
    for module, matrix in matrices.items():
        if ".experts." not in module:
            parameters[f"{module}.weight"].copy_(matrix)
            continue
        experts, expert, projection = module.rsplit(".", 2)
        if projection == "down_proj":
            parameters[f"{experts}.down_proj"][int(expert)] = matrix
        else:
            parameters[f"{experts}.gate_up_proj"][int(expert)].chunk(2)[projection == "up_proj"].copy_(matrix)
    return model


def sequences_of(folder, text, samples, seq_len):
    tokenizer = AutoTokenizer.from_pretrained(folder, config=AutoConfig.for_model("deepseek_v3"))
    ids = tokenizer(text.read_text(), add_special_tokens=False).input_ids
    return torch.tensor(ids[: samples * seq_len]).view(samples, seq_len)


def token_kl(reference_logits, logits):
    expected, got = reference_logits.double().log_softmax(-1), logits.double().log_softmax(-1)
    return torch.nn.functional.kl_div(got, expected, log_target=True, reduction="none").sum(-1)


def relative_error(got, expected):
    return float((got.double() - expected.double()).norm() / expected.double().norm())


def watched(model, ids):
    """Run the whole model. Gives the logits, and each module's first input and its output by name."""
    seen = {}
    hooks = [
        module.register_forward_hook(lambda _, args, output, name=name: seen.update({name: (args, output)}))
        for name, module in model.named_modules()
    ]
    logits = model(inputs_embeds=model.get_input_embeddings()(ids).requires_grad_(), use_cache=False).logits
    for hook in hooks:
        hook.remove()
    return logits, seen


def expert_inner(experts, expert, inputs):
    gate, up = (inputs @ experts.gate_up_proj[expert].T).chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def traced(model, ids):
    """Logits, each layer's output and each MoE layer's chosen experts."""
    hidden, routes = [], {}
    for index, layer in enumerate(model.model.layers):
        layer.register_forward_hook(lambda _, __, output: hidden.append(output))
        for name, module in layer.named_modules():
            if name.endswith(".experts"):
                module.register_forward_pre_hook(lambda _, args, index=index: routes.update({index: args[1]}))
    return model(ids).logits, hidden, routes
