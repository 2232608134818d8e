"""The rules that several engines share. Each engine's file in named/ calls those that hold for it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.support import SUPPORT
from mlaquant.formats.fp8 import BLOCK
from mlaquant.formats.int4 import INT4
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.scheme import MODELOPT
from mlaquant.models import HEAD, Role, split_layer
from mlaquant.models.quirks import QuantizedModules
from mlaquant.utils.engine_names import ON_SGLANG, SERVING, VLLM
from mlaquant.utils.errors import first_of
from mlaquant.utils.faults import Fault

DEQUANTIZE = "give it the output of 'mlaquant dequantize'"
_OTHER_SIZE = "choose another --tp or --ep"


def general_faults(d: Deployment) -> Iterator[Fault]:
    """Those of the format and of the family, which name their engines themselves."""
    family, role = d.architecture.family, d.architecture.role
    for format in dict.fromkeys(part.scheme.format for part in d.parts):
        if format.name not in SUPPORT:
            yield Fault("moe-kernel", "quantization_config", f"it has no kernels for {format.title}", DEQUANTIZE)
    if HEAD in d.in_fp8 and d.scheme.layout != MODELOPT:
        effect = f"it cannot divide the block scales of {HEAD} by the vocabulary"
        yield Fault("fp8-blocks", HEAD, effect, "quantize the head to INT8, or leave it alone", SERVING)
    if family.fuses_experts and (routed := [*d.routed, *d.fp8_experts]):
        effect, fix = "of its 4-bit experts, only those in the release's MXFP4 have biases", "serve the release"
        yield Fault("family-class", routed[0], effect, fix, ON_SGLANG)
        if nvfp4 := [module for module in d.routed if d.schemes[module].format is NVFP4]:
            effect = "its NVFP4 experts have no biases, which this family's need (use --format int4)"
            yield Fault("family-class", nvfp4[0], effect, fix, (VLLM,))
        elif d.fp8_experts or any(d.schemes[module].format is not INT4 for module in d.routed):
            effect = "its class has taken 4-bit experts only in the release's MXFP4 and in INT4 (use --format int4)"
            yield Fault("family-class", routed[0], effect, fix, (VLLM,), blocks=False, unknown=True)
    if (d.quantized or d.only_fp8 or d.plain_experts) and not family.described:
        modules = QuantizedModules(
            four_bit=Counter(map(role, d.quantized)),
            fp8=Counter(map(role, d.in_fp8)),
            moe_layers=len({split_layer(module)[0] for module in (*d.routed, *d.fp8_experts, *d.plain_experts)}),
            has_plain_experts=bool(d.plain_experts),
            modelopt=d.scheme.layout == MODELOPT,
            static_inputs=d.scheme.static_inputs,
        )
        yield from family.quantization_faults(modules)


def parallel_faults(d: Deployment, mlp_ranks: int, expert_ranks: int) -> Iterator[Fault]:
    """For an engine that divides attention by --tp, dense and shared MLPs among `mlp_ranks`, and each expert so."""
    if d.ranks % d.tp or d.ranks % d.ep:
        yield Fault("expert-parallel", "--ep", f"neither of --tp {d.tp} and --ep {d.ep} divides the other", _OTHER_SIZE)
        return
    yield from _whole_parts(d, mlp_ranks, expert_ranks)
    groups, blocks = defaultdict[int, dict[str, str]](dict), {}
    for module, (_, inputs) in d.quantized.items():
        linear, ranks = d.architecture.linear(module), d.ranks_sharing(module, mlp_ranks, expert_ranks)
        if linear and linear.split == "inputs" and inputs % (ranks * (group_size := d.schemes[module].group_size)):
            groups[group_size][module] = f"{module} has {inputs / ranks:g} inputs on each of {ranks} ranks"
    for group_size, uneven in groups.items():
        problem = f"{first_of(uneven.values())}, which groups of {group_size} do not divide"
        fix = f"{_OTHER_SIZE}, or quantize with a smaller group or --exclude"
        yield Fault("tensor-parallel", next(iter(uneven)), problem, fix)
    for module, shape in d.in_fp8.items() if d.scheme.layout != MODELOPT else ():
        linear, ranks = d.architecture.linear(module), d.ranks_sharing(module, mlp_ranks, expert_ranks)
        if ranks > 1 and linear and linear.split and (size := shape[linear.split == "inputs"]) % (BLOCK * ranks):
            blocks[module] = f"{module} has {size / ranks:g} {linear.split} on each of {ranks} ranks"
    if blocks:
        problem = f"{first_of(blocks.values())}, which FP8 blocks of {BLOCK} do not divide"
        problem += " (use --exclude, or --rest bf16)" if d.quantized and not d.is_mix else ""
        yield Fault("fp8-blocks", next(iter(blocks)), problem, f"{_OTHER_SIZE}, or store these in BF16")


def _whole_parts(d: Deployment, mlp_ranks: int, expert_ranks: int) -> Iterator[Fault]:
    """What must divide evenly, whatever the format."""
    model, kv_heads = d.architecture, d.kv_heads
    if model.heads % d.tp:
        problem = f"--tp {d.tp} does not divide the {model.heads} attention heads"
        yield Fault("tensor-parallel", "num_attention_heads", problem, _OTHER_SIZE)
    elif kv_heads and kv_heads % d.tp and d.tp % kv_heads:
        problem = f"--tp {d.tp} is neither a divisor nor a multiple of the {kv_heads} KV heads"
        yield Fault("tensor-parallel", "num_key_value_heads", problem, _OTHER_SIZE)
    if model.expert_width % expert_ranks:
        problem = f"the expert width, {model.expert_width}, does not divide among {expert_ranks} ranks"
        yield Fault("tensor-parallel", model.family.expert_width_key, problem, _OTHER_SIZE)
    shared = model.family.shared_modules(model)
    widths = {Role.SHARED: next((shape[1] for name, shape in shared.items() if name.endswith(".down_proj")), 0)}
    if model.is_moe(0) is False:
        widths[Role.DENSE] = model.config.number("intermediate_size")
    for role, width in widths.items():
        if width % mlp_ranks:
            problem = f"the width of the {role}, {width}, does not divide among {mlp_ranks} ranks"
            yield Fault("tensor-parallel", str(role), problem, _OTHER_SIZE)


def balancing_faults(d: Deployment, engine: str) -> Iterator[Fault]:
    """For an engine that runs its expert-parallel load balancer."""
    family = d.architecture.family
    if engine not in family.moves_experts:
        yield Fault("eplb", "--eplb", f"it neither moves nor replicates the experts of {family.title}", "drop --eplb")
    if d.mixed_experts:
        problem = "EPLB moves experts through one layer's buffers, so it needs one format in all MoE layers"
        yield Fault("eplb", "--eplb", problem, "quantize every layer's experts alike, or drop --eplb")
    if d.ep == 1:
        advice = "EPLB needs several ranks, so the command lacks it"
        yield Fault("eplb", "--eplb", advice, "give --ep or --tp", blocks=False)
