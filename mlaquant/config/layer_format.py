"""The option that gives modules another scheme than --format's."""

from collections.abc import Iterable, Mapping

from mlaquant.formats.registry import labelled_scheme
from mlaquant.utils.errors import InputError


def parse_layer_format(name: str, value: object) -> dict[str, str] | None:
    """Whole labels by glob, in the order given. It takes a mapping, or texts of the form GLOB=LABEL."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        texts = value if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
        pairs = [x.rpartition("=")[::2] if isinstance(x, str) else (x, None) for x in texts]
    found, labels = dict[str, str](), dict[str, str]()
    for glob, label in pairs:
        if not (isinstance(glob, str) and isinstance(label, str) and glob.strip()):
            raise InputError(
                f"'{name}' gives each glob a format, as --layer-format '*.o_proj=int8' does. "
                "In a recipe, its entries are lines such as \"'*.o_proj': int8\"."
            )
        if label not in labels:
            labels[label] = labelled_scheme(label.strip().lower().replace("_", "-")).label
        found.pop(glob := glob.strip(), None)  # a later entry wins, so it takes the later place too
        found[glob] = labels[label]
    return found or None
