"""The checkpoints and inputs for the kernels, and the results that they must give."""

import shutil
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path

import torch
from engines.cases import CASES
from torch import Tensor

from mlaquant import quantize
from mlaquant.formats.registry import labelled_scheme
from tests.helpers.oracles import decode_integers, decode_nvfp4
from tests.helpers.toys import editing, make_toy, tensors_of

WIDTHS = {
    **dict.fromkeys(("int3-g32", "int3-g128", "int2-g64", "int5-g64", "int6-g32"), ("mix-narrow",)),
    "int8-g32": ("int8",),
}
"""Labels of formats, for Humming alone, and the cases that they speak for."""
OUTPUTS = {
    **{name: (name, f"{name}-all") for name in ("nvfp4", "nvfp4-ct", "int4", "w4a4", "w4a4-ct")},
    **{name: (name,) for name in ("int4-g64", "int4-g128", "nvfp4-fp8-rest", "int4-fp8-rest", "w4a4-fp8-rest")},
    **WIDTHS,
}
"""Each has the options of the case or label of its name, but no linear left in BF16. It speaks for these cases."""
DATA = {"calibration": str(files("mlaquant") / "data/smoke.txt"), "samples": 4, "seq_len": 64}
WIDTH, EXPERTS = 256, 4
SIZES = dict.fromkeys(("hidden_size", "moe_intermediate_size", "q_lora_rank"), WIDTH) | {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "n_routed_experts": EXPERTS,
    "routed_scaling_factor": 1.0,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 64,
    "v_head_dim": 64,
}
"""Every tested matrix has 256 inputs. As in the releases, MLA's fused one ends in half a block of FP8."""
LAYER, ROUTED = "model.layers.0.", "mlp.experts"
LINEARS = {
    "self_attn.fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "self_attn.q_b_proj": ("q_b_proj",),
    "self_attn.o_proj": ("o_proj",),
    "mlp.shared_experts.gate_up_proj": ("gate_proj", "up_proj"),
    "mlp.shared_experts.down_proj": ("down_proj",),
}
LINEAR_BATCHES, EXPERT_BATCHES = (1, 8, 48), (1, 8, 64)
"""They reach Marlin's tiles of 8 and of 48 tokens, which are those built."""


def make_source(folder: Path) -> Path:
    """Blocks of very different sizes, a row of zeros and a tiny row test the ends of the scales' range."""
    with editing(make_toy(folder, **SIZES)) as tensors:
        for name, weight in tensors.items():
            if "_proj" in name:
                rows, columns = weight.shape
                weight *= torch.randn(rows, columns // 16).mul(0.7).exp().repeat_interleave(16, 1)
                weight[:, 128:] *= 3
                weight[3], weight[5] = 0, weight[5] * 2**-12
    return folder


def make_output(source: Path, name: str) -> Path:
    options = labelled_scheme(name).settings if name in WIDTHS else CASES[name].options
    options = options | ({} if "rest" in options else {"scope": "all"})
    quantize(source, source.with_name(name), method="search", **options, **DATA if options["format"] == "nvfp4" else {})
    return source.with_name(name)


def _swap_nibbles(part: str, tensor: Tensor) -> Tensor | None:
    if part in ("weight", "weight_packed") and not tensor.is_floating_point():
        return (tensor.view(torch.uint8) << 4 | tensor.view(torch.uint8) >> 4).view(tensor.dtype)


def _shift_scales(part: str, tensor: Tensor) -> Tensor | None:
    if part == "weight_scale" and tensor.dim() == 2:
        return tensor.float().roll(1, 1).to(tensor.dtype)


def _invert_global_scale(part: str, tensor: Tensor) -> Tensor | None:
    if part.startswith("weight_") and tensor.numel() == 1:
        return 1 / tensor


CONTROLS: dict[str, Callable[[str, Tensor], Tensor | None]] = {
    "swapped nibbles": _swap_nibbles,
    "shifted scales": _shift_scales,
    "inverted global scale": _invert_global_scale,
}


def make_controls(folder: Path) -> Iterator[tuple[Path, set[str]]]:
    """For each fault that the checkpoint can have: a copy with it, and the modules that it must spoil."""
    for control, damage in CONTROLS.items():
        copy = shutil.copytree(folder, folder.with_name(f"{folder.name} with {control}"))
        with editing(copy) as tensors:
            changed = {k: x for k, v in tensors.items() if (x := damage(k.rpartition(".")[2], v)) is not None}
            tensors |= changed
        modules = {name.rpartition(".")[0] for name in changed}
        if spoiled := {name for name in (ROUTED, *LINEARS) if _members(name)[0] in modules}:
            yield copy, spoiled


def _members(name: str, expert: int = 0) -> list[str]:
    if name == ROUTED:
        return [f"{LAYER}{ROUTED}.{expert}.{x}_proj" for x in ("gate", "up", "down")]
    return [f"{LAYER}{name.rpartition('.')[0]}.{member}" for member in LINEARS[name]]


def _decode(tensors: dict[str, Tensor], module: str) -> Tensor:
    parts = {name.removeprefix(module + "."): x for name, x in tensors.items() if name.startswith(module + ".")}
    codes, scales = parts.get("weight", parts.get("weight_packed")), parts["weight_scale"]
    if codes.dtype == torch.int32:
        return decode_integers(codes, scales, WIDTH)
    if codes.dtype == torch.uint8:
        factor = parts["weight_scale_2"].double() if "weight" in parts else 1 / parts["weight_global_scale"].double()
        return decode_nvfp4(codes, scales, factor)
    return codes.double() * (torch.kron(scales, torch.ones(128, 128))[: len(codes)] if scales.dim() else scales)


def _inputs(tokens: int, scale: Tensor | float = 2**-7) -> Tensor:
    """Values that FP8 holds exactly, by blocks or at this scale, so that an engine's rounding adds no error."""
    values = torch.randn(tokens, WIDTH).mul(128).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    values[:, ::128] = 448
    return (values * scale).bfloat16()


def make_batches(folder: Path) -> tuple[dict[str, list[tuple]], dict[str, Tensor]]:
    """Each module's arguments, and its outputs for all of them in float64."""
    torch.manual_seed(0)
    tensors, batches, expected = tensors_of(folder), {}, {}
    for name in LINEARS:
        first = _members(name)[0]
        static = f"{first}.input_scale" in tensors and tensors[f"{first}.weight"].is_floating_point()
        scale = [tensors[f"{first}.input_scale"]] if static else []
        batches[name] = [(_inputs(tokens, *scale),) for tokens in LINEAR_BATCHES]
        matrix = torch.cat([_decode(tensors, member) for member in _members(name)])
        expected[name] = torch.cat([x for (x,) in batches[name]]).double() @ matrix.T

    chosen = [torch.rand(tokens, EXPERTS).topk(2) for tokens in EXPERT_BATCHES]
    batches[ROUTED] = [(_inputs(len(weights)), routes.int(), weights) for weights, routes in chosen]
    inputs, routes, weights = (torch.cat(x).double() for x in zip(*batches[ROUTED], strict=True))
    expected[ROUTED] = torch.zeros_like(inputs)
    for expert in range(EXPERTS):
        gate, up, down = (_decode(tensors, member) for member in _members(ROUTED, expert))
        outputs = (torch.nn.functional.silu(inputs @ gate.T) * (inputs @ up.T)) @ down.T
        expected[ROUTED] += (weights * (routes == expert)).sum(1, keepdim=True) * outputs
    return batches, expected
