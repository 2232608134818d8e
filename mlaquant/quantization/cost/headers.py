"""Headers for a checkpoint that is not at hand: the tensors of its config, in the formats that the config declares."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlaquant.checkpoint.matching import Built, Matcher, Refused
from mlaquant.checkpoint.ngram import DTYPE_KEY, FP8_NAME, FP8_TYPE, SCALE, is_table_part
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.formats.encoding import Encoding
from mlaquant.formats.layouts import recognise
from mlaquant.formats.quant_config import PLAIN, V4_EXPERTS, Declared, UnknownFormat, declare
from mlaquant.formats.scheme import DEEPSEEK_FP8
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import Architecture, Role, text_config
from mlaquant.models.config import LenientConfig
from mlaquant.utils.engine_names import VLLM
from mlaquant.utils.errors import InputError

_DTYPES = {"float16": "F16", "float32": "F32"}
_FIXED_IN_FP8 = re.compile(r"(indexer\.(wq_b|wk|q_b_proj)|o_a_proj|\.(e|h|main)_proj|engram\.wkv)$")
"""Linears that mlaquant never quantizes, and the FP8 releases do."""
_IN_FLOAT32 = re.compile(r"_hc\.|hc_(head|attn|ffn)|e_score_correction_bias|position_bias")
_OF_TABLES = {"codes": "F8_E4M3", "exponents": "F8_E8M0"}
_DRAFT_TREE = re.compile(r"(model\.)?mtp\.(layers\.)?\d+\.")
_NOWHERE = Path()


def made_up_weights(
    config: dict[str, Any], side: dict[str, Any], architecture: Architecture, experts: Sequence[int]
) -> dict[str, Weight]:
    """By their common names, with only these of each layer's routed experts."""
    text, weights = text_config(config), dict[str, Weight]()
    dtype = _DTYPES.get(str(text.get("dtype") or text.get("torch_dtype")), "BF16")
    try:
        if (declared := declare(text, side)).unread:
            raise UnknownFormat(declared.unread[0])
        matcher = Matcher(declared, VLLM)
        vision = LenientConfig(config).section("vision_config")
        for name, shape in architecture.family.model_tensors(architecture, experts, vision).items():
            if min(shape, default=1) < 1:
                raise InputError(f"its sizes do not give {name} a shape. Give a folder that holds the weights too.")
            module = module_of(name)
            if is_table_part(name):
                weights |= _table_shard(
                    name, shape, dtype, text.get(DTYPE_KEY) == FP8_NAME or declared.method == DEEPSEEK_FP8
                )
            elif (
                name.endswith(".weight")
                and len(shape) == 2
                and (encoding := _encoding(module, declared, matcher, architecture)) != PLAIN
            ):
                weights[name] = _packed(module, shape, encoding, text.get("expert_dtype") is not None)
            else:
                own = "I64" if name.endswith("tid2eid") else "F32" if _IN_FLOAT32.search(name) else dtype
                own = _OF_TABLES.get(name.rpartition(".")[2], own)
                weights[name] = TensorRef(name, own, shape, _NOWHERE, 0)
    except (UnknownFormat, Refused) as error:
        raise InputError(f"the quantization config declares what mlaquant does not read: {error}.") from error
    return weights


def _table_shard(name: str, shape: tuple[int, ...], dtype: str, in_fp8: bool) -> dict[str, Weight]:
    scale = f"{module_of(module_of(name))}.{SCALE}"
    specs = {name: (FP8_TYPE, shape), scale: ("BF16", (1,))} if in_fp8 else {name: (dtype, shape)}
    return {name: TensorRef(name, *spec, _NOWHERE, 0) for name, spec in specs.items()}


def _encoding(module: str, declared: Declared, matcher: Matcher, architecture: Architecture) -> Encoding:
    """How a matrix is stored, which is how vLLM would build it."""
    naming, in_tree, like = architecture.family.naming, _DRAFT_TREE.match(module), module
    if in_tree:
        like = naming.common(f"{naming.on_disk('model.layers')}.{architecture.layers}.{module[in_tree.end() :]}")
    linear = architecture.linear(like)
    if linear is None and architecture.family.derived:  # its config lists what was left out
        held = architecture.role(module) in (Role.FIXED, Role.RECURRENT) and declared.method == DEEPSEEK_FP8
        return matcher.encoding(Built(naming.on_disk(module))) if held else PLAIN
    if linear is None and not (declared.method == DEEPSEEK_FP8 and _FIXED_IN_FP8.search(like)):
        return PLAIN
    if linear is None or linear.role is not Role.EXPERT:
        return matcher.encoding(Built(naming.on_disk(module)))
    if in_tree and declared.experts:  # V4's draft layer stays as it was released
        return V4_EXPERTS
    return matcher.encoding(Built(naming.on_disk(module).rsplit(".", 2)[0], experts=True))


def _packed(module: str, shape: tuple[int, ...], encoding: Encoding, exponents: bool) -> Weight:
    """A made-up matrix. `exponents` says that the scales of FP8 ones are powers of two, in a byte each."""
    parts = encoding.format.declared_parts(module, shape, encoding)
    if exponents and encoding.format.is_fp8:
        parts[encoding.scale] = "F8_E8M0", parts[encoding.scale][1]
    stored = {part: TensorRef(f"{module}.{part}", *x, _NOWHERE, 0) for part, x in parts.items()}
    return recognise(module, stored, encoding.format)
