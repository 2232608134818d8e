"""Rules about the numbers in scales and weights."""

import math
import re
import struct
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from mlaquant.checkpoint.location import Location
from mlaquant.engines.check import reading
from mlaquant.engines.check.modules import GLOBAL_SCALES, INPUT_SCALES, REQUANTIZE, Model, Module
from mlaquant.formats import fp8, mxfp4, nvfp4
from mlaquant.formats.base import EXPONENT_SCALES
from mlaquant.formats.layouts import Packed
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.models import EMBEDDING, HEAD, Architecture, split_layer
from mlaquant.utils.engine_names import ON_SGLANG, SERVERS, SERVING, VLLM
from mlaquant.utils.faults import Fault

FOLDER_BYTES, HUB_BYTES = 256 * 2**20, 8 * 2**20
"""How much is read of the block scales, and again of the weights. On the Hub no weight is read."""
HUB_REQUESTS = 600
"""For the scalars, and a tenth of it for block scales. The Hub limits the rate of requests."""
_HOLE = bytes(8 * 2**10)
_LEAST_BYTES = 64 * 2**10
_ABSURD_WEIGHT, _ABSURD_INPUT = 2.0**20, 2.0**17
_ABSURD_AFTER_A_NORM = 2.0**12
"""RMSNorm's output is at most its gain times the root of its width."""
_UNREAD = re.compile("scale|put_m(in|ax)$")
"""Scales have rules of their own, and a bound on a linear's inputs or outputs may be infinite."""
_KV_SCALES = ("k_scale", "v_scale")
# For each type: the unsigned integer of its size, and the least magnitude that is NaN or infinite.
_NOT_FINITE = {"F8_E4M3": ("u1", 0x7F), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80), "F32": ("<u4", 0x7F800000)}
_SPREADS = "NaN spreads through the layer to the logits"


class Values:
    def __init__(self, model: Model, source: Location, thorough: bool, not_checked: list[str]) -> None:
        self._model, self._source, self._not_checked = model, source, not_checked
        self._remote = bool(source.repo)
        self._budget = HUB_BYTES if self._remote else sys.maxsize if thorough else FOLDER_BYTES
        self._scalars: dict[str, float] = {}

    def faults(self, kv_cache: bool) -> Iterator[Fault]:
        blocks: list[TensorRef] = []
        scalars, weights, shapes, signed = [], [], {}, set()
        for module in self._model.modules.values():
            parts, weight = module.parts, module.weight
            singles = [parts[part] for part in (*GLOBAL_SCALES, *INPUT_SCALES, *_KV_SCALES) if part in parts]
            if isinstance(weight, Packed):
                is_single = weight.scales.numel == 1 and weight.scales.dtype not in EXPONENT_SCALES
                (singles if is_single else blocks).append(weight.scales)
                if weight.format.signed_scales:
                    signed.add(weight.scales.name)
                if weight.format.is_fp8:  # every other code is a number
                    weights.append(weight.codes)
                if (stated := parts.get("weight_shape")) and stated.dtype in ("I32", "I64"):
                    shapes[stated.name] = (stated, weight.shape)
            else:
                weights += [
                    x for part, x in parts.items() if x.dtype in FLOATS and x.numel and not _UNREAD.search(part)
                ]
            scalars += [x for x in singles if x.numel == 1 and x.dtype in FLOATS]
            blocks += [x for x in singles if x.dtype == "F8_E4M3"]

        for tensor, data in self._read(scalars + [x for x, _ in shapes.values()], "scalar scales", None):
            if tensor.name in shapes:
                yield from _stated_shape(tensor, data, shapes[tensor.name][1])
            else:
                self._scalars[tensor.name] = value = _number(tensor.dtype, data)
                yield from _scalar(tensor.name, value)
        yield from self._input_ranges()
        for tensor, data in self._read(blocks, "block scales", self._budget):
            yield from _block_scales(tensor, data, tensor.name in signed)
        if self._remote:
            self._not_checked.append("The weights' values: on the Hub they are not read")
        else:
            for tensor, data in self._read(weights, "unquantized and FP8 weights", self._budget):
                if not _is_finite(tensor.dtype, data):
                    yield Fault("weight-finite", tensor.name, _SPREADS, "restore it from the source")
        if architecture := self._model.architecture:
            yield from self._fused(architecture)
            yield from self._tied_head() if architecture.tied_head and not self._remote else ()
            yield from self._kv_scales(architecture) if kv_cache else ()

    def sample_codes(self, count: int) -> list[TensorRef]:
        """The codes of so many packed matrices, from all over the model. On the Hub no weight is read."""
        weights = [module.weight for module in self._model.modules.values()]
        codes = [weight.codes for weight in weights if isinstance(weight, Packed) and weight.packs_codes]
        return [] if self._remote else reading.spread(codes, count)

    def holes(self, codes: Sequence[TensorRef]) -> Iterator[Fault]:
        """Every packed code is a number, so the only damage that shows in them is a long run of zero bytes."""
        for tensor, data in reading.read(self._source, codes, None):
            if _HOLE in bytes(data):
                effect = "these weights are all alike, as after a copy that left a hole in the file"
                fix = "compare the shard with its source, unless these rows are meant to be empty"
                yield Fault("weight-zero", tensor.name, effect, fix, blocks=False, detail="8 KiB or more of zero bytes")

    def _read(
        self, tensors: Sequence[TensorRef], what: str, budget: int | None
    ) -> Iterator[tuple[TensorRef, memoryview]]:
        """Notes what it leaves out."""
        requests = (HUB_REQUESTS if budget is None else HUB_REQUESTS // 10) if self._remote else None
        chosen = tensors if budget is None else reading.sample(tensors, budget, _LEAST_BYTES)
        total, done = sum(tensor.nbytes for tensor in tensors), 0
        for tensor, data in reading.read(self._source, chosen, requests):
            done += len(data)
            yield tensor, data
        if done < total:
            way = "check a downloaded copy" if self._remote else "--thorough reads them all"
            self._not_checked.append(f"{total - done:,} of {total:,} bytes of {what}: {way}")

    def _input_ranges(self) -> Iterator[Fault]:
        """An inverted scale implies activations of a size that no model has."""
        architecture = self._model.architecture
        for module in self._model.modules.values():
            linear = architecture and architecture.linear(module.name)
            for part in module.parts.keys() & {*(INPUT_SCALES if module.weight else ()), *_KV_SCALES}:
                if not 0 < (value := self._scalars.get(module.parts[part].name, 0)) < math.inf:
                    continue
                peak = fp8.LARGEST * (1 / value if part == "input_global_scale" else value)
                if part in INPUT_SCALES and isinstance(module.weight, Packed) and module.weight.format.has_global_scale:
                    peak *= module.weight.format.largest
                normed = part in _KV_SCALES or (linear and linear.split != "inputs")
                if peak > (_ABSURD_AFTER_A_NORM if normed else _ABSURD_INPUT):
                    effect = "the scale is made for absurd sizes, so real activations round coarsely or to zero"
                    fix = "store its reciprocal if it is inverted: only input_global_scale divides. Or calibrate again"
                    detail = f"{value:g} implies activations up to {peak:.2g}"
                    yield Fault("scale-range", module.parts[part].name, effect, fix, detail=detail)

    def _fused(self, architecture: Architecture) -> Iterator[Fault]:
        groups: dict[str, list[Module]] = defaultdict(list)
        for module in self._model.modules.values():
            if not module.parts.keys().isdisjoint((*GLOBAL_SCALES, *INPUT_SCALES, "weight_scale")):
                groups[architecture.fused_group(module.name)].append(module)
        for name, group in groups.items():
            # Other merged FP8 matrices are rounded again to their largest scale, which is sound.
            latents = name.endswith("qkv_a_proj") and any(
                isinstance(x.weight, Packed) and max(x.weight.shape) > fp8.BLOCK for x in group
            )
            parts = [*GLOBAL_SCALES, *INPUT_SCALES]
            if latents:
                parts.append("weight_scale")
            for part in parts if len(group) > 1 else ():
                found = {
                    key: self._scalars[key]
                    for x in group
                    if part in x.parts and (key := x.parts[part].name) in self._scalars
                }
                if len({value for value in found.values() if 0 < value < math.inf}) > 1:
                    detail = ", ".join(f"{key.split('.')[-2]} has {value:.9g}" for key, value in found.items())
                    effect = "engines merge these matrices and keep one of the scales, so the others compute wrongly"
                    fix = f"{REQUANTIZE}, with one scale for each fused group"
                    engines = ON_SGLANG if part == "weight_scale" else SERVING
                    yield Fault("fused-scale", next(iter(found)), effect, fix, engines, detail=detail)

    def _tied_head(self) -> Iterator[Fault]:
        """transformers, and so `validate`, unties a stored head that differs."""
        stored = [module.weight for name in (HEAD, EMBEDDING) if (module := self._model.modules.get(name))]
        tables = [x for x in stored if isinstance(x, TensorRef) and x.dtype in FLOATS and x.numel]
        if len(tables) < 2 or tables[0].dtype != tables[1].dtype:
            return
        starts = [next(reading.pieces(table, reading.PIECE_BYTES)) for table in tables]
        if len({bytes(data) for _, data in reading.read(self._source, starts, None)}) > 1:
            effect = "a server that ties them skips this tensor and uses the embedding, while transformers uses it"
            fix, detail = "set 'tie_word_embeddings' to false, or drop the tensor", "it differs from the tied embedding"
            yield Fault("head-tied", tables[0].name, effect, fix, SERVING, blocks=False, detail=detail)

    def _kv_scales(self, architecture: Architecture) -> Iterator[Fault]:
        modules, is_mla, quirks = self._model.modules, architecture.family.is_mla, architecture.family.quirks
        for name in () if quirks.vllm_takes_draft_kv_scales else filter(architecture.mtp_prefix, modules):
            for part in sorted(modules[name].parts.keys() & _KV_SCALES):
                effect, fix = "its class for the MTP layer stops at this", "remove these tensors, as quantize does"
                yield Fault("kv-scale", modules[name].parts[part].name, effect, fix, (VLLM,))
        held = {split_layer(name)[0] for name in modules}
        for layer in sorted(x for x in held if x is not None and x < architecture.layers):
            for attention, part in product(architecture.attentions(layer), _KV_SCALES):
                homes = [f"{attention}.{part[0]}_proj", *([] if is_mla else [attention])]
                names = [modules[x].parts[part].name for x in homes if x in modules and part in modules[x].parts]
                scale = self._scalars.get(names[0], 1) if names else 1
                if not names and not is_mla:
                    effect = "an FP8 KV cache is declared, but no scale has this name: 1 is used, which clips at 448"
                    fix = "calibrate with --kv-cache fp8, or serve with an unquantized cache"
                    yield Fault("kv-scale", f"{homes[0]}.{part}", effect, fix, SERVERS, blocks=False)
                elif is_mla and scale != 1:
                    effect = "SGLang stores MLA's cache unscaled, yet its FlashMLA and TRT-LLM kernels multiply by this"
                    fix = "remove these tensors, or quantize again, which writes none"
                    yield Fault("kv-scale", names[0], effect, fix, ON_SGLANG, False, f"{scale:.9g}, not 1")
                elif quirks.sglang_fuses_kv_scales and names[0].endswith(f"_proj.{part}"):
                    effect = f"its class for {architecture.family.title} looks for this in qkv_proj, and stops"
                    yield Fault("kv-scale", names[0], effect, f"name it self_attn.{part}, as quantize does", ON_SGLANG)
                elif scale > 1:
                    effect = "many of SGLang's classes drop this scale and use 1, which holds no value above 448"
                    fix, detail = "serve with an unquantized cache there", f"made for {scale * fp8.LARGEST:.0f}"
                    yield Fault("kv-scale", names[0], effect, fix, ON_SGLANG, False, detail)


def _number(dtype: str, data: memoryview) -> float:
    raw = b"\0\0" + data if dtype == "BF16" else data
    return float(struct.unpack("<e" if dtype == "F16" else "<f", raw)[0])


def _scalar(name: str, value: float) -> Iterator[Fault]:
    part, largest = name.rpartition(".")[2], nvfp4.LARGEST * nvfp4.MAX_SCALE
    if not math.isfinite(value):
        yield Fault("scale-finite", name, _SPREADS, REQUANTIZE, detail=str(value))
    elif value <= 0:
        effect = "engines divide by it, or multiply a whole matrix by it"
        fix = f"{REQUANTIZE}; a matrix of zeros and an expert that saw no data need a positive scale too"
        yield Fault("scale-range", name, effect, fix, detail=f"{value:g}")
    elif part in GLOBAL_SCALES:
        peak = largest * (value if part == "weight_scale_2" else 1 / value)
        if peak > _ABSURD_WEIGHT:
            effect, detail = "the weights decode to absurd sizes", f"{value:g} implies weights up to {peak:.2g}"
            fix = "store its reciprocal: modelopt multiplies by the global scale, and compressed-tensors divides"
            yield Fault("scale-range", name, effect, fix, detail=detail)


def _stated_shape(tensor: TensorRef, data: memoryview, shape: tuple[int, ...]) -> Iterator[Fault]:
    if (stated := struct.unpack("<2i" if tensor.dtype == "I32" else "<2q", data)) != shape:
        effect, detail = (
            "the codes are unpacked to this shape",
            f"holds {list(stated)}, but the codes are {list(shape)}",
        )
        yield Fault("tensor-shape", tensor.name, effect, REQUANTIZE, detail=detail)


def _is_finite(dtype: str, data: memoryview) -> bool:
    kind, limit = _NOT_FINITE[dtype]
    bits = np.frombuffer(data, kind)
    return bool((bits & (np.iinfo(kind).max >> 1)).max() < limit)


def _block_scales(tensor: TensorRef, data: memoryview, signed: bool) -> Iterator[Fault]:
    """`signed` says that negative scales are usual in the format."""
    if tensor.dtype in EXPONENT_SCALES:
        if np.frombuffer(data, "u1").max() == mxfp4.NAN_BYTE:
            yield Fault("scale-finite", tensor.name, _SPREADS, REQUANTIZE, detail="NaN")
        return
    kind, limit = _NOT_FINITE[tensor.dtype]
    bits, sign = np.frombuffer(data, kind), 1 << 8 * np.dtype(kind).itemsize - 1
    if (top := int(bits.max())) >= limit:  # rare, so one pass clears most tensors
        if not _is_finite(tensor.dtype, data):
            yield Fault("scale-finite", tensor.name, _SPREADS, REQUANTIZE, detail="NaN or infinity")
        elif top > sign and tensor.dtype == "F8_E4M3":
            effect = "NVFP4 kernels take block scales to have no sign"
            yield Fault("scale-range", tensor.name, effect, REQUANTIZE, SERVING, detail="negative")
        elif top > sign and not signed:
            effect, fix = "it decodes, but few quantizers write one", "run 'mlaquant validate' to rule out damage"
            yield Fault("scale-range", tensor.name, effect, fix, blocks=False, detail="negative")
    elif not top:
        effect = "these weights decode to zeros, as after a copy that left a hole in the file"
        fix = "compare the shard with its source, unless the matrix is meant to be empty"
        yield Fault("scale-range", tensor.name, effect, fix, blocks=False, detail="all zero")
    if tensor.dtype == "F8_E4M3" and (count := np.count_nonzero(bits - 1 < nvfp4.MIN_SCALE_BYTE - 1)):
        effect = "Marlin kernels cannot hold block scales below 2^-6: vLLM erases those blocks, SGLang misreads them"
        fix = "quantize with block scales clamped at 2^-6, or serve on a GPU with FP4 kernels"
        yield Fault("scale-subnormal", tensor.name, effect, fix, SERVERS, False, f"{count} of {len(bits)} blocks")
