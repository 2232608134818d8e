"""SGLang 1.0.1. Its `--tp-size` counts all ranks, and divides the dense and shared MLPs whatever attention does."""

from collections import defaultdict
from collections.abc import Iterator

from mlaquant.config.gpus import lacks_fp8
from mlaquant.engines.deployment import Deployment
from mlaquant.engines.engine import Engine
from mlaquant.engines.launch import Launch, flag
from mlaquant.engines.rules import balancing_faults, parallel_faults
from mlaquant.engines.support import MARLIN
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.scheme import MODELOPT, Scheme
from mlaquant.models import HEAD, Role, layer_prefix, split_layer
from mlaquant.utils.engine_names import SGLANG
from mlaquant.utils.errors import first_of
from mlaquant.utils.faults import Fault, launch_with

SERVER = "python -m sglang.launch_server --model-path"
_ALWAYS_FOLDS = "Glm4MoeForCausalLM"
"""Unlike the others, this class folds shared experts into the routed ones even if the ignore list names them."""


def _faults(d: Deployment) -> Iterator[Fault]:
    yield from parallel_faults(d, mlp_ranks=d.ranks, expert_ranks=d.ranks // d.ep)
    yield from _expert_parallel(d)
    if d.eplb:
        yield from balancing_faults(d, SGLANG)
    for part in d.parts:
        yield from _format_faults(part)
    yield from _shared_experts(d)
    is_old = lacks_fp8(d.capability)
    if (d.quantized or d.only_fp8) and d.in_fp8 and d.scheme.layout != MODELOPT and (is_old or not d.capability):
        advice = "block FP8 needs a GPU of compute capability 8.9 or later"
        yield Fault("fp8-blocks", next(iter(d.in_fp8)), advice, "on older GPUs, store these in BF16", blocks=is_old)
    quirks = d.architecture.family.quirks
    if quirks.sglang_via_transformers:
        yield from _via_transformers(d)
    if d.drafts and quirks.experts_beside_fp8:
        problem = "it builds the MTP layer's experts in MXFP4, so speculation fails"
        yield Fault("mtp-quantized", d.drafts[0], problem, "drop --quantize-mtp")
    elif d.drafts and d.scheme.layout == MODELOPT and not (d.in_fp8 or d.is_mix or quirks.sglang_quantizes_draft):
        problem = "under the modelopt layout it builds MTP layers unquantized, so speculation fails"
        yield Fault("mtp-quantized", d.drafts[0], problem, "keep the MTP layer in BF16, or use compressed-tensors")


def _via_transformers(d: Deployment) -> Iterator[Fault]:
    advice = "launch with {}: it has no class of its own for these tensor names"
    yield launch_with("family-class", "architectures", advice, SGLANG, "--model-impl transformers")
    if d.tp > 1:
        effect = "through transformers it divides the KV cache's heads, but not this family's attention, and stops"
        yield Fault("tensor-parallel", "--tp", effect, "use vLLM, or one GPU")
    elif d.ranks > 1:
        effect = "through transformers it has not run replicas of attention in the tests"
        yield Fault("expert-parallel", "--ep", effect, "use vLLM, or one GPU", blocks=False, unknown=True)
    if not d.routed:
        effect = "through transformers it loads no experts that are stacked, as unquantized ones usually are"
        yield Fault("family-class", "experts", effect, "quantize every layer's experts", blocks=False, unknown=True)


def _format_faults(d: Deployment) -> Iterator[Fault]:
    """Of one scheme."""
    support, title, first = d.support, d.scheme.format.title, next(iter(d.quantized))
    if not support.sglang_experts:
        problem = "it has kernels only for integers of 4 and 8 bits"
        yield Fault("moe-kernel", first, problem, "use vLLM, or quantize to INT4")
        return
    if not support.sglang_linears and (
        linears := [x for x in d.quantized if d.architecture.role(x) is not Role.EXPERT]
    ):
        problem = f"it takes {title} only in routed experts, and not in {first_of(linears)} (use --scope experts)"
        yield Fault("moe-kernel", linears[0], problem, "give the linears another format")
    if support.sglang_advice:
        advice = f"{title} {support.sglang_advice}"
        yield Fault("moe-kernel", first, advice, "use another format", blocks=d.lacks_hopper)
    if d.routed and support.sglang_experts == MARLIN:
        yield from _moe_kernels(d)
    if HEAD in d.quantized and d.scheme.format is NVFP4 and d.scheme.layout != MODELOPT:
        problem = f"in this layout it stops as it repacks {HEAD} in NVFP4 (use --layout modelopt)"
        yield Fault("moe-kernel", HEAD, problem, "use the modelopt layout, or give the head an integer format")
    yield from linear_faults(d, d.ranks)
    if not support.absorbs:
        yield from absorbing_faults(d)


def _expert_parallel(d: Deployment) -> Iterator[Fault]:
    family, experts = d.architecture.family, d.architecture.experts
    if d.ep > d.tp and not family.quirks.sglang_attention_dp:
        problem = f"its class for {family.title} divides attention among all ranks, so --tp must equal --ep {d.ep}"
        yield Fault("expert-parallel", "--tp", problem, f"use --tp {d.ep}")
    spare = d.redundant or -experts % d.ep
    if spare and SGLANG in family.moves_experts:
        advice = f"launch with {{}}, which gives each of {d.ep} ranks as many experts"
        yield launch_with("expert-parallel", "--ep", advice, SGLANG, f"--ep-num-redundant-experts {spare}")
    elif spare and not d.redundant:
        problem = f"--ep {d.ep} does not divide the {experts} experts, and it replicates none of {family.title}"
        yield Fault("expert-parallel", "--ep", problem, "choose another --ep")


def _moe_kernels(d: Deployment) -> Iterator[Fault]:
    hidden, width = d.architecture.expert_inputs, d.architecture.expert_width / (d.ranks // d.ep)
    # Marlin's tiles are 64 by 128, either way round, and it pads nothing. For compressed-tensors it allows one way.
    tile = 64 if d.scheme.layout == MODELOPT and width % 128 == 0 else 128
    if width % 64 or hidden % tile:
        needs = f"a hidden size divisible by {tile}, not {hidden}"
        if width % 64:
            needs = f"an expert width per rank divisible by 64, not {width:g}"
            needs += " (an --ep as large as --tp leaves experts whole)" * (d.ranks > d.ep)
        problem = f"its Marlin MoE kernel needs {needs}"
        if d.scheme.group_size in d.support.triton_groups:
            advice = f"launch with {{}}: {problem}"
            yield launch_with("moe-kernel", "hidden_size", advice, SGLANG, "--moe-runner-backend triton")
        else:
            subject = d.architecture.family.expert_width_key if width % 64 else "hidden_size"
            yield Fault("moe-kernel", subject, problem, "raise --ep, lower --tp, or quantize to INT4")
    if d.scheme.layout == MODELOPT and not d.scheme.static_inputs and d.fp8_experts:
        advice = "on Blackwell it rounds the activations of NVFP4 too: the backend that would not has no FP8 experts"
        yield Fault("moe-kernel", "quant_algo", advice, "use the compressed-tensors layout", blocks=False)
    elif d.scheme.layout == MODELOPT and not d.scheme.static_inputs:
        advice = "launch with {}; otherwise it rounds the activations to FP4 too, on Blackwell"
        yield launch_with("moe-kernel", "quant_algo", advice, SGLANG, "--moe-runner-backend marlin")
    factor = d.architecture.config.get("routed_scaling_factor")
    if d.scheme.layout != MODELOPT and d.scheme.static_inputs and factor not in (None, 1):
        problem = "on Blackwell it omits routed_scaling_factor for W4A4 in this layout (use --layout modelopt)"
        yield Fault("moe-kernel", "routed_scaling_factor", problem, "quantize with --layout modelopt")


def linear_faults(d: Deployment, mlp_ranks: int) -> Iterator[Fault]:
    uneven, tile = {}, d.support.sglang_linear_tile
    for module, (_, inputs) in d.quantized.items():
        if (linear := d.architecture.linear(module)) and linear.role is not Role.EXPERT:
            ranks = d.ranks_sharing(module, mlp_ranks, 1) if linear.split == "inputs" else 1
            if inputs % (ranks * tile) and not inputs % (ranks * d.scheme.group_size):
                uneven[module] = f"{module} has {inputs // ranks} inputs on a rank"
    if uneven:
        problem = f"{first_of(uneven.values())}, and its {d.scheme.format.title} kernel needs a multiple of {tile}"
        yield Fault("tensor-parallel", next(iter(uneven)), problem, "choose another --tp, or use --exclude")


def _shared_experts(d: Deployment) -> Iterator[Fault]:
    family, role = d.architecture.family, d.architecture.role
    routed: dict[int | None, Scheme | None] = {split_layer(module)[0]: None for module in d.plain_experts}
    shared = defaultdict[int | None, dict[str, Scheme | None]](dict)
    for module in (*d.quantized, *d.in_fp8):
        if role(module) is Role.EXPERT:
            routed[split_layer(module)[0]] = d.scheme_of(module)
        elif role(module) is Role.SHARED:
            shared[split_layer(module)[0]][module] = d.scheme_of(module)
    modules, always = [], _ALWAYS_FOLDS in family.classes
    for layer, scheme in routed.items():
        own = shared[layer]
        odd = [module for module, x in own.items() if x != scheme]
        modules += [x for x in odd if always or d.hides_shared or (not scheme and x in d.quantized)]
        if always and scheme and len(own) < 3:  # gate, up and down
            modules.append(f"{layer_prefix(layer or 0)}{family.experts}")
    packed = [x for own in shared.values() for x in own if x in d.quantized and x.endswith(".gate_proj")]
    if always and packed and d.scheme.layout != MODELOPT and (modules or not routed or d.ep > 1):
        problem = (
            f"in this layout, its class for {family.title} takes packed shared experts only by folding them, which "
            "needs the routed experts' format in every layer, and no --ep (use --scope experts)"
        )
        yield Fault("shared-experts", packed[0], problem, "leave the shared experts in BF16 or FP8")
    elif modules:
        advice = "launch with {}: a layer's shared and routed experts differ in format"
        yield launch_with("shared-experts", modules[0], advice, SGLANG, "--disable-shared-experts-fusion")

    if family.quirks.sglang_unnamed_shared and len({x for own in shared.values() for x in own.values()}) > 1:
        problem = f"its class for {family.title} builds all shared experts in one format"
        yield Fault("family-class", "shared_experts", problem, "treat all shared experts alike")
    gates = (x for own in shared.values() for x in own if x in d.in_fp8 and x.endswith(".gate_proj"))
    if lone := [x for x in gates if not d.scheme_of(f"{x.removesuffix('gate_proj')}down_proj")]:
        problem = f"it fails on {first_of(lone)} in FP8 beside an unquantized down_proj"
        yield Fault("shared-experts", lone[0], problem, "quantize all of a shared expert, or none")


def absorbing_faults(d: Deployment) -> Iterator[Fault]:
    if modules := d.having(Role.KV_B):
        problem = f"MLA cannot absorb {first_of(modules)} in {d.scheme.format.title} (use --exclude '*kv_b_proj')"
        yield Fault("absorbed-attention", modules[0], problem, "quantize again, leaving kv_b_proj out")


def _command(launch: Launch) -> str:
    d = launch.deployment
    words = [flag("--tp-size", d.ranks), flag("--ep-size", d.ep), flag("--attn-dp-size", d.ranks // d.tp)]
    words.append("--enable-eplb" * (d.eplb and d.ep > 1))
    words.append(flag("--context-length", launch.context))
    if launch.nodes > 1:
        words.append(f'--nnodes {launch.nodes} --node-rank "$NODE" --dist-init-addr "$HEAD:20000"')
    words.append(flag("--tool-call-parser", launch.tool_parser.sglang))
    words.append(flag("--reasoning-parser", launch.reasoning_parser.sglang))
    words.append(flag("--speculative-algorithm", d.architecture.family.quirks.sglang_speculation) * d.speculates)
    return launch.line(SERVER, launch.model, *words)


ENGINE = Engine("SGLang", _faults, _command)
