"""The number formats that mlaquant reads, and the schemes that --format can ask for."""

from mlaquant.formats.base import Format
from mlaquant.formats.bf16 import BF16
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.int4 import INT4
from mlaquant.formats.integer import INT2, INT3, INT5, INT6, INT8
from mlaquant.formats.mxfp4 import MXFP4
from mlaquant.formats.mxfp8 import MXFP8
from mlaquant.formats.nvfp4 import NVFP4
from mlaquant.formats.scheme import Scheme
from mlaquant.formats.w4a8 import W4A8
from mlaquant.utils.errors import InputError

FORMATS: list[Format] = [NVFP4, INT4, INT2, INT3, INT5, INT6, INT8, W4A8, MXFP4, MXFP8, FP8]
REST_FORMATS = {format.name: format for format in (BF16, FP8)}
"""By the values of --rest."""


def format_options() -> dict[str, Format]:
    """The formats by the values of --format. The first is the default."""
    return {option: format for format in FORMATS for option in format.options}


def group_size_options() -> tuple[int, ...]:
    """The values of --group-size."""
    return tuple(sorted({size for format in FORMATS if len(format.group_sizes) > 1 for size in format.group_sizes}))


def named_scheme(name: str, group_size: int | None = None, layout: str | None = None) -> Scheme:
    """The scheme of a value of --format, with the format's defaults."""
    format = format_options()[name]
    static_inputs = name != format.options[0]
    return Scheme(format, group_size or format.group_sizes[0], layout or format.layouts[0], static_inputs)


def labelled_scheme(label: str, layout: str | None = None) -> Scheme:
    """The scheme that has this `label`. A value of --format stands for its default group size."""
    if label in REST_FORMATS:
        return REST_FORMATS[label].scheme(layout or REST_FORMATS[label].layouts[0])
    known = {name: named_scheme(name, None, layout) for name in format_options()}
    sized = (named_scheme(name, size, layout) for name, x in known.items() for size in x.format.group_sizes)
    if not (scheme := (known | {x.label: x for x in sized}).get(label)):
        endings = ", ".join(f"-g{size}" for size in group_size_options())
        raise InputError(
            f"{label!r:.60} names no format. Choose from {', '.join(known | REST_FORMATS)}. "
            f"An integer format may end in its group size: {endings}."
        )
    if scheme.layout not in scheme.format.layouts:
        raise InputError(f"The {layout} layout does not hold {label}. Use --layout {scheme.format.layouts[0]}.")
    return scheme


def weight_only_schemes() -> list[Scheme]:
    """Those that need no calibration."""
    writable = [format for format in FORMATS if format.options]
    return [Scheme(x, size, layout) for x in writable for layout in x.layouts for size in x.group_sizes]


def readable_formats() -> str:
    """Their titles, for a message."""
    *titles, last = (format.title for format in FORMATS if format is not W4A8)
    return f"{', '.join(titles)} or {last}"
