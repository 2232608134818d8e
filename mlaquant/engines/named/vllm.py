"""vLLM 0.36. Under expert parallelism it spreads whole experts over all its tensor- and data-parallel ranks."""

import json
import shlex
from collections.abc import Iterator

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.engine import Engine
from mlaquant.engines.launch import Launch, flag
from mlaquant.engines.rules import balancing_faults, parallel_faults
from mlaquant.formats.scheme import MODELOPT
from mlaquant.models import HEAD
from mlaquant.utils.engine_names import VLLM
from mlaquant.utils.faults import Fault, launch_with

_SQRT_SOFTPLUS_EXPERTS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 576)
"""The counts that topk_softplus_sqrt_kernels.cuh is built for. A GPU has no other way to route so."""


def _faults(d: Deployment) -> Iterator[Fault]:
    if 1 < d.ep < d.tp:
        problem = f"it spreads the experts over all ranks, so --ep {d.ep} cannot be less than --tp {d.tp}"
        yield Fault("expert-parallel", "--ep", problem, f"use --ep {d.tp}")
    yield from parallel_faults(d, mlp_ranks=d.tp, expert_ranks=1 if d.ep > 1 else d.tp)
    yield from _routing_kernel(d)
    if _balances(d):
        yield from balancing_faults(d, VLLM)
    for part in d.parts:
        if advice := part.support.vllm_advice:
            blocks = part.lacks_hopper and len(part.routed) < len(part.quantized)
            yield Fault("moe-kernel", next(iter(part.quantized)), advice, "use another format elsewhere", blocks=blocks)
        if part.routed:
            yield from _balancing_backend(part) if _balances(d) and not d.mixed_experts else ()
            yield from _moe_kernels(part)
    if d.kv_cache and d.architecture.family.is_mla and d.scheme.layout != MODELOPT:
        advice = "launch with {}: in this layout, MLA's cache would stay in 16 bits"
        yield launch_with("kv-cache", "kv_cache_scheme", advice, VLLM, "--kv-cache-dtype fp8")
    if d.speculates and (fault := _misbuilt_draft(d)):
        yield fault
    if fixed := d.architecture.family.mtp_fixed:
        for module in (x for x in (*d.quantized, *d.in_fp8) if x.endswith(fixed) and d.architecture.mtp_prefix(x)):
            yield Fault("mtp-quantized", module, "it builds this in BF16, so speculation fails", "keep it in BF16")


def _routing_kernel(d: Deployment) -> Iterator[Fault]:
    experts, config, family = d.architecture.experts, d.architecture.config, d.architecture.family
    scoring = config.get("scoring_func", family.routing.get("scoring_func"))
    if scoring == "sqrtsoftplus" and experts not in _SQRT_SOFTPLUS_EXPERTS:
        nearest = " or ".join(map(str, sorted(sorted(_SQRT_SOFTPLUS_EXPERTS, key=lambda x: abs(x - experts))[:2])))
        problem = f"its GPU kernel for sqrtsoftplus routing is built for {nearest} experts, but not for {experts}"
        yield Fault("moe-kernel", "n_routed_experts", problem, f"prune to {nearest} experts")


def _moe_kernels(d: Deployment) -> Iterator[Fault]:
    """Of one scheme. --moe-backend holds for all layers, and Humming takes every format of ours."""
    hidden, width = d.architecture.expert_inputs, d.architecture.expert_width / (1 if d.ep > 1 else d.tp)
    if hidden % (tile := d.support.marlin_tile):
        advice = f"launch with {{}}, which pads: Marlin needs a hidden size divisible by {tile}, not {hidden}"
        yield launch_with("moe-kernel", "hidden_size", advice, VLLM, "--moe-backend humming")
    if hidden % (tile := d.support.vllm_expert_tile) or (tile > 1 and width % tile):
        problem = (
            f"its {d.scheme.format.title} experts need a hidden size and a width per rank divisible by {tile}, "
            f"not {hidden} and {width:g}"
        )
        yield Fault("moe-kernel", d.routed[0], problem, "give --ep, which leaves experts whole, or quantize to INT4")


def _misbuilt_draft(d: Deployment) -> Fault | None:
    """Why its command does not speculate."""
    quirks, so = d.architecture.family.quirks, "so this is served without speculation"
    if quirks.experts_beside_fp8 and d.routed and not d.drafts:
        problem = f"it builds the MTP layer's experts in NVFP4 like the others, {so}"
        return Fault("mtp-quantized", "moe_quant_algo", problem, "to speculate, give --quantize-mtp", blocks=False)
    if quirks.vllm_draft_reads_head and HEAD in d.quantized and d.scheme.layout == MODELOPT:
        problem = f"its MTP layer stops at a packed head in this layout, {so}"
        return Fault("mtp-quantized", HEAD, problem, "to speculate, give --layout compressed-tensors", blocks=False)
    return None


def _balances(d: Deployment) -> bool:
    """It has replicas only under EPLB."""
    return d.eplb or bool(d.redundant)


def _balancing_backend(d: Deployment) -> Iterator[Fault]:
    title, fix = d.scheme.format.title, "quantize to NVFP4 with --layout modelopt, or drop --eplb"
    if d.scheme.layout == MODELOPT:
        if d.scheme.static_inputs and (d.redundant or d.architecture.experts % d.ep):
            # Its own CUTLASS kernel would keep W4A4, but needs Blackwell and fails on a BF16 layer, such as MTP's.
            advice = "launch with {}, which keeps activations in 16 bits: FlashInfer's kernels lack replicas' scales"
            yield launch_with("eplb", "--eplb", advice, VLLM, "--moe-backend marlin")
    elif d.scheme.static_inputs:
        advice = "launch with {}: EPLB on W4A4 in this layout needs it, and so a GPU of compute capability 10"
        yield launch_with("eplb", "--eplb", advice, VLLM, "--moe-backend flashinfer_trtllm")
    elif d.support.vllm_triton:
        yield launch_with("eplb", "--eplb", f"launch with {{}}: EPLB on {title} needs it", VLLM, "--moe-backend triton")
    elif MODELOPT not in d.scheme.format.layouts:
        yield Fault("eplb", "--eplb", f"EPLB does not run on {title}", fix)
    else:
        problem = f"EPLB does not run on weight-only {title} in the compressed-tensors layout (use --layout modelopt)"
        yield Fault("eplb", "--eplb", problem, fix)


def _command(launch: Launch) -> str:
    d = launch.deployment
    words = [flag("--tensor-parallel-size", d.tp)]
    if d.ep > 1:
        words += [flag("--data-parallel-size", d.ep // d.tp), "--enable-expert-parallel"]
        words.append("--enable-eplb" * _balances(d))
    if d.redundant:
        words.append(f"--eplb-config {_json(num_redundant_experts=d.redundant)}")
    words.append(flag("--max-model-len", launch.context))
    if launch.nodes > 1:
        words.append(f'--nnodes {launch.nodes} --node-rank "$NODE" --master-addr "$HEAD"')
        words.append('$([ "$NODE" -eq 0 ] || echo --headless)')
    words.append(flag("--enable-auto-tool-choice --tool-call-parser", launch.tool_parser.vllm))
    words.append(flag("--reasoning-parser", launch.reasoning_parser.vllm))
    if d.speculates and not _misbuilt_draft(d):
        words.append(f"--speculative-config {_json(method='mtp', num_speculative_tokens=1)}")
    return launch.line("vllm serve", launch.model, *words)


def _json(**settings: object) -> str:
    return shlex.quote(json.dumps(settings))


ENGINE = Engine("vLLM", _faults, _command)
