"""How a model's own text is cut into rows for decoding, and whether that fits a device."""

from collections.abc import Callable

from mlaquant.checkpoint.ngram import is_table_part
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.weights import Weight, module_of
from mlaquant.formats.layouts import Packed
from mlaquant.formats.nvfp4 import BLOCK
from mlaquant.models import Architecture, Role

_ROWS, _SHORTEST_ROW = 512, 256
"""A step reads every expert, however few rows it has. So rows are as short as it takes to have this many."""
_CPU_ROWS, _CPU_TOKENS = 128, 2**15
"""A CPU's batch does not follow its memory, since the batch decides the order of sums, and so the text."""
_GPU_ROWS = range(32, 1025)
_SPARE_BYTES = {"cpu": 2**29, "cuda": 2**31}
"""For the experts that are being packed, a step's activations, and the libraries."""


def needs_packing(architecture: Architecture, module: str, weight: Weight) -> bool:
    """Whether the 4-bit copy rounds a matrix. Those outside the routed experts are few, and lose most."""
    is_small = isinstance(weight, Packed) and weight.is_narrow
    return architecture.role(module) is Role.EXPERT and not is_small and weight.shape[-1] % BLOCK == 0


def copy_bytes(source: Checkpoint, copies: Callable[[str], float] = lambda _: 1) -> int:
    """The memory of the 4-bit copy. Where `source` is a sample, `copies` says how many tensors a name stands for."""
    total = 0.0
    for name, weight in source.weights.items():
        if source.architecture.role(module_of(name)) not in (Role.MTP, Role.VISION) and not is_table_part(name):
            packed = needs_packing(source.architecture, module_of(name), weight)
            total += copies(name) * (weight.numel * 9 / 16 if packed else weight.nbytes)
    return round(total)


def row_length(samples: int, seq_len: int) -> int:
    """The tokens in a row, which is the number of decode steps. A sequence is a whole number of rows, cut to size."""
    parts = max(1, min(-(-_ROWS // samples), seq_len // _SHORTEST_ROW))
    return -(-seq_len // parts)


def row_count(samples: int, seq_len: int) -> int:
    return samples * -(-seq_len // row_length(samples, seq_len))


def row_bytes(architecture: Architecture, length: int, device: str) -> int:
    """The memory that decoding takes for each row: its caches and its logits. `device` is `cpu` or `cuda`."""
    number, heads, native = architecture.config.number, architecture.heads, architecture.family.native_attention
    size = number("head_dim") or architecture.hidden // heads
    width = 2 * size * max(number("num_key_value_heads", heads), number("swa_num_key_value_heads"))
    if architecture.family.is_mla and native:
        width = number("kv_lora_rank") + number("qk_rope_head_dim") + number("index_head_dim")
    elif architecture.family.is_mla:  # transformers may cache each head's keys and values
        width = heads * (number("qk_nope_head_dim") + number("qk_rope_head_dim") + number("v_head_dim"))
    cache = length * len(architecture.cached_layers) * width * (2 if native and device == "cuda" else 4)
    states = len(architecture.recurrent_layers) * 4 * 128 * 4 * architecture.hidden  # heads of 128, in float32
    ratios = (architecture.config.entry("compress_ratios", layer) for layer in architecture.cached_layers)
    states += sum(x for x in ratios if isinstance(x, int)) * 2 * size * 4  # a group's values and scores, until it ends
    return cache + states + 16 * number("vocab_size")


def batch_rows(architecture: Architecture, copy: int, samples: int, seq_len: int, device: str, room: int) -> int:
    """How many rows to decode at once beside a copy of `copy` bytes, or 0 if `room` bytes are too few."""
    rows, length = row_count(samples, seq_len), row_length(samples, seq_len)
    fitting = (room - copy - _SPARE_BYTES[device]) // row_bytes(architecture, length, device)
    if device == "cpu":
        batch = min(rows, _CPU_ROWS, max(1, _CPU_TOKENS // length))
        return batch if batch <= fitting else 0
    if fitting < min(rows, _GPU_ROWS[0]):
        return 0
    return -(-rows // -(-rows // min(fitting, _GPU_ROWS[-1])))  # batches of one size
