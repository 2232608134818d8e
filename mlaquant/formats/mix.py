"""A checkpoint's several formats as a short table."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from mlaquant.formats.bf16 import BF16
from mlaquant.formats.quant_config_writer import Assignment
from mlaquant.models import split_layer
from mlaquant.utils.quoting import code, table


@dataclass(frozen=True)
class MixRow:
    part: str
    """A scheme group's name inside a layer, such as `mlp.experts`."""
    label: str
    layers: str
    """Such as `1-4, 7`. Empty for a module outside the layers."""


def mix_rows(assignment: Assignment) -> list[MixRow]:
    """A row for each format of each part. A part that no layer has quantized is left out."""
    architecture, parts = assignment.architecture, defaultdict[str, dict[str, set[int]]](dict)
    for module in assignment.modules:
        if architecture.linear(module):
            (layer, part), scheme = split_layer(architecture.scheme_group(module)), assignment.schemes.get(module)
            layers = parts[part].setdefault(scheme.label if scheme else BF16.name, set())
            layers.update([] if layer is None else [layer])
    quantized = {part: labels for part, labels in parts.items() if labels.keys() != {BF16.name}}
    return [MixRow(part, label, _ranges(x)) for part in sorted(quantized) for label, x in quantized[part].items()]


def mix_table(rows: Iterable[MixRow]) -> str:
    """In Markdown."""
    return table(
        ("Part", "Format", "Layers"), *((code(x.part), code(x.label), x.layers and code(x.layers)) for x in rows)
    )


def _ranges(layers: Iterable[int]) -> str:
    runs = ([layer for _, layer in run] for _, run in groupby(enumerate(sorted(layers)), lambda x: x[1] - x[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
