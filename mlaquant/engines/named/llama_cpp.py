"""llama.cpp at commit f5e6915c2: its converter writes a GGUF file, which llama-server runs.

What `scripts/test-engines` has not served is unknown.
"""

from collections.abc import Iterator

from mlaquant.engines.deployment import Deployment
from mlaquant.engines.engine import Engine
from mlaquant.engines.evidence import class_name, loaded
from mlaquant.engines.launch import Launch
from mlaquant.formats.int4 import INT4
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.scheme import MODELOPT
from mlaquant.models import Role
from mlaquant.utils.engine_names import LLAMA_CPP
from mlaquant.utils.errors import first_of
from mlaquant.utils.faults import Fault

_BLOCK = 64
"""The inputs in one of its NVFP4 blocks."""
_OTHER = "use another engine"


def _faults(d: Deployment) -> Iterator[Fault]:
    family, format = d.architecture.family, d.scheme.format
    if format not in (NVFP4, INT4) and (d.quantized or d.in_fp8 or d.other_formats):
        yield _not_run("quantization_config", "this format")
    elif not family.quirks.llama_cpp_converts:
        problem = f"its converter takes the experts of {family.title} only in their release's format"
        yield Fault(LLAMA_CPP, "model_type", problem, "convert the release")
    elif LLAMA_CPP not in loaded().get(class_name(d.architecture), ()):
        yield _not_run("model_type", family.title)
    elif d.other_formats or d.is_mix:
        yield _not_run("quantization_config", "this mix of formats")
    elif family.is_mla and not d.architecture.config.get("q_lora_rank"):
        yield _not_run("q_lora_rank", "MLA without q_lora_rank, which it knows only in some released sizes")
    elif d.quantized:
        yield from _nvfp4_faults(d) if format is NVFP4 else _int4_faults(d)
    if d.ranks > 1 or d.eplb:
        advice = "it spreads a model over GPUs in its own way, so its command has no --tp, --ep or --eplb"
        yield Fault(LLAMA_CPP, "--tp", advice, f"{_OTHER} for these", blocks=False)


def _nvfp4_faults(d: Deployment) -> Iterator[Fault]:
    model = d.architecture
    drafts = [module for module in d.quantized if model.mtp_prefix(module)]
    attention = [*d.having(Role.ATTENTION), *d.having(Role.KV_B), *d.having(Role.RECURRENT)]
    if uneven := [module for module, (_, inputs) in d.quantized.items() if inputs % _BLOCK]:
        problem = f"its NVFP4 blocks of {_BLOCK} do not divide the inputs of {first_of(uneven)}"
        yield Fault(LLAMA_CPP, uneven[0], problem, "--exclude these")
    if model.family.is_mla and (latent := [module for module in attention if not module.endswith(".o_proj")]):
        problem = f"it has no global scales for MLA, so {first_of(latent)} cannot be in NVFP4 (use --scope mlp)"
        yield Fault(LLAMA_CPP, latent[0], problem, "leave attention unquantized")
    elif others := [module for module in d.quantized if model.role(module) not in _served_roles(d)]:
        yield _not_run(others[0], f"{first_of(others)} in NVFP4")
    if drafts and model.family.quirks.llama_cpp_drops_mtp:
        problem = "its converter fails on an MTP layer in NVFP4 (drop --quantize-mtp)"
        yield Fault(LLAMA_CPP, drafts[0], problem, "keep the MTP layer in BF16")
    elif drafts:
        yield _not_run(drafts[0], "this family's MTP layer in NVFP4")
    if d.in_fp8 and d.scheme.layout == MODELOPT:
        problem = "its converter fails on FP8 beside NVFP4 in the modelopt layout (use --rest bf16)"
        yield Fault(LLAMA_CPP, next(iter(d.in_fp8)), problem, "use the compressed-tensors layout")
    elif d.in_fp8:
        advice = "its converter turns the FP8 matrices into BF16"
        yield Fault(LLAMA_CPP, next(iter(d.in_fp8)), advice, "give it --fp8-as-q8", blocks=False)


def _served_roles(d: Deployment) -> tuple[Role, ...]:
    return Role.EXPERT, Role.SHARED, Role.DENSE, *(() if d.architecture.family.is_mla else (Role.ATTENTION,))


def _int4_faults(d: Deployment) -> Iterator[Fault]:
    if d.routed and d.architecture.family.stacked:
        problem = f"its converter fails on the INT4 experts of {d.architecture.family.title} (use --format nvfp4a16)"
        yield Fault(LLAMA_CPP, d.routed[0], problem, "quantize to NVFP4")
    elif d.in_fp8:
        problem = "its converter fails on FP8 beside INT4 (use --rest bf16)"
        yield Fault(LLAMA_CPP, next(iter(d.in_fp8)), problem, "store these in BF16")
    elif d.kv_cache and not d.architecture.family.is_mla:
        problem = "its converter fails on KV cache scales beside INT4 (drop --kv-cache)"
        yield Fault(LLAMA_CPP, "k_scale", problem, "quantize without them")
    else:
        advice = "its converter turns INT4 into BF16, so the GGUF file is as large as an unquantized model"
        yield Fault(LLAMA_CPP, "quantization_config", advice, "quantize to NVFP4", blocks=False)


def _not_run(subject: str, what: str) -> Fault:
    return Fault(LLAMA_CPP, subject, f"it has not served {what} in the tests", "try it", blocks=False, unknown=True)


def _command(launch: Launch) -> str:
    """Unless the variable says otherwise, Blackwell rounds activations to 4 bits for compressed-tensors."""
    scheme = launch.deployment.scheme
    variable = "GGML_CUDA_MMQ_PREC=q8 " if scheme.format is NVFP4 and not scheme.static_inputs else ""
    return f"python convert_hf_to_gguf.py {launch.model} --outfile model.gguf && {variable}llama-server -m model.gguf"


_REMARK = (
    "`convert_hf_to_gguf.py` is in llama.cpp's source. It needs a folder and a tokenizer that it knows, and it runs a "
    "tokenizer's Python code without asking."
)
ENGINE = Engine("llama.cpp", _faults, _command, _REMARK)
