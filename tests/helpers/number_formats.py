"""The named families' toys in their releases' number formats, and in BF16 with the same values."""

import re
import shutil

import torch

from mlaquant.checkpoint.split_reader import open_model
from mlaquant.models import Role
from tests.helpers.releases import to_fp8
from tests.helpers.toys import editing, editing_json

FP8 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MATRIX = re.compile(r"experts\.(\d+\.\w+\.weight|\w+_proj)$")


def _fp8(matrices, block):
    """With powers of two, so that BF16 holds the values. The sides must be whole blocks."""
    rows, columns = block or matrices.shape[-2:]
    blocks = matrices.float().unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
    scales = (blocks.abs().amax((-3, -1), keepdim=True) / 448).log2().ceil().exp2()
    scales *= 2.0 ** torch.randint(4, scales.shape)  # so that no two neighbours need be alike
    codes = (blocks / scales).to(FP8)
    return codes.view(matrices.shape), scales.squeeze((-3, -1)), (codes.float() * scales).view(matrices.shape)


def block_fp8(name, matrices):
    codes, scales, values = _fp8(matrices, (128, 128))
    return {name: codes, f"{name}_scale_inv": scales}, values


def mistral_large4(name, matrix):
    codes, scales, values = _fp8(matrix, (128, 128))
    return {name: codes, name.replace(".weight", ".qscale_weight"): scales.bfloat16()}, values


def mistral_small4(name, stack):
    codes, scales, values = _fp8(stack, None)
    inputs = torch.ones(len(stack)).bfloat16()
    return {name: codes, f"{name}_scale_inv": scales.bfloat16(), f"{name}_activation_scale": inputs}, values


def mxfp8(name, matrices):
    codes, scales, values = _fp8(matrices, (1, 32))
    scale = f"{name}_scale_inv" if name.endswith(".weight") else f"{name}_scale"
    return {name: codes, scale: (scales.log2() + 127).byte()}, values


def gpt_oss(name, stack):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = stack.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 123, blocks.shape[:3], dtype=torch.uint8)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, convert_moe_packed_tensors(blocks, scales)


RELEASED = {
    "gpt_oss": (gpt_oss, {"quant_method": "mxfp4"}),
    "mistral3": (mistral_small4, {"quant_method": "fp8", "activation_scheme": "static"}),
    "mistral_large4": (mistral_large4, BLOCKS),
    "hy_v4": (mxfp8, {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
    "minimax_m3_vl": (mxfp8, {"quant_method": "mxfp8", "weight_block_size": [1, 32]}),
    "qwen3_vl_moe": (block_fp8, BLOCKS),
    "glm5_next": (block_fp8, BLOCKS),
}


def as_released(toy, name, folder):
    """The release and its BF16 twin. Only the routed experts are quantized."""
    torch.manual_seed(0)
    (encode, declared), (release, plain) = RELEASED[name], (shutil.copytree(toy, folder / x) for x in ("a", "b"))
    with editing(release) as packed, editing(plain) as decoded, editing_json(release / "config.json") as config:
        for key in list(filter(_MATRIX.search, decoded)):
            parts, values = encode(key, packed.pop(key))
            packed |= parts
            decoded[key] = values.bfloat16()
        others = [key.removesuffix(".weight") for key in decoded if not _MATRIX.search(key)]
        config["quantization_config"] = declared | {"ignore" if "quant_algo" in declared else "ignored_layers": others}
    return release, plain


def with_fp8_linears(folder):
    """Turn every linear that blocks fit into FP8, as the releases do. The routed experts stay."""
    model = open_model(folder).architecture
    with editing(folder) as tensors, editing_json(folder / "config.json") as config:
        others = []
        for module in [key.removesuffix(".weight") for key, x in tensors.items() if x.ndim == 2 and "weight" in key]:
            linear, matrix = model.linear(common := model.family.naming.common(module)), tensors.get(f"{module}.weight")
            if linear and linear.role is not Role.EXPERT and (common.endswith("_mqa") or not len(matrix) % 128):
                tensors[f"{module}.weight"], tensors[f"{module}.weight_scale_inv"] = to_fp8(matrix)
            else:
                others.append(module)
        config["quantization_config"] = BLOCKS | {"ignored_layers": others}
    return folder
