"""The GPUs that --fit knows, and their names as people and nvidia-smi write them."""

import re
from typing import NamedTuple

from mlaquant.utils.errors import InputError, did_you_mean

_SPARK = "DGX Spark"
GPUS = {
    "A10": (22, 8.6),
    "L4": (22, 8.9),
    "RTX 3090": (24, 8.6),
    "RTX 4090": (24, 8.9),
    "RTX 5090": (32, 12.0),
    "A40": (45, 8.6),
    "L40": (45, 8.9),
    "L40S": (45, 8.9),
    "RTX A6000": (48, 8.6),
    "RTX 6000 Ada": (48, 8.9),
    "A100": (80, 8.0),
    "A800": (80, 8.0),
    "H100": (80, 9.0),
    "H800": (80, 9.0),
    "H100 NVL": (93, 9.0),
    "GH200": (95, 9.0),
    "H20": (95, 9.0),
    "RTX PRO 6000": (95, 12.0),
    _SPARK: (119, 12.1),
    "H200": (140, 9.0),
    "B200": (179, 10.0),
    "B300": (268, 10.3),
}
"""The GiB that the driver offers, and the compute capability. A DGX Spark shares its memory with the system."""
_OTHER_NAMES = {"GB10": _SPARK, "H200 NVL": "H200", "RTX 6000 PRO": "RTX PRO 6000", "RTX 3090 Ti": "RTX 3090"}
MAX_GPUS = 1024
_TIMES = r"[x\N{MULTIPLICATION SIGN}*]"
_COUNT = re.compile(rf"(\d{{1,9}}) *{_TIMES} *(.*)|(\d{{1,3}}) +(?![mg]i?b?$)(.*)")
_COUNT_LAST = re.compile(rf"(.*?) *(?:(?<!rt){_TIMES}|:) *(\d{{1,3}})")
_SIZE = re.compile(r"(?:^|(?<=[ _(-]))(\d+(?:\.\d+)?) *([mg])i?b?(?![^\W_])")
_NOT_OF_NAME = re.compile(
    r"nvidia|geforce|blackwell|workstation|server|edition|generation|max.?q|sxm\d?|pcie|hbm\de?|dgx|rtx|[\W_]"
)
_ON_THE_BOX = 1.1
"""A maker's figure is up to so many times what the driver offers."""


class Gpus(NamedTuple):
    number: int
    name: str
    gib: float
    capability: float | None = None
    """None where only their size is given."""

    @classmethod
    def parse(cls, written: object) -> "Gpus":
        number, kind = _counted(text if len(text := str(written).strip().lower()) <= 100 else "")
        if not 1 <= number <= MAX_GPUS:
            raise InputError(f"--fit takes from 1 to {MAX_GPUS} GPUs, not {number}.")
        size = _SIZE.search(kind)
        given = float(size[1]) / (1024 if size[2] == "m" else 1) if size else 0  # makers write GB for GiB
        if not (bare := _bare(_SIZE.sub("", kind, 1))) and given:
            return cls(number, f"{given:g} GiB", given)
        known = {_bare(name): name for name in GPUS} | {_bare(other): name for other, name in _OTHER_NAMES.items()}
        if name := known.get(bare) or known.get(bare.removesuffix("s")):
            gib, capability = GPUS[name]
            if not size or gib <= given <= _ON_THE_BOX * gib:
                return cls(number, name, gib, capability)
            return cls(number, f"{name} {given:g}GB", given, capability)
        names = [name.replace(" ", "-") for name in GPUS]
        raise InputError(
            f"--fit cannot be '{written}'.{did_you_mean(kind.upper(), names)} Give a count and a size, such as "
            f"2x96GiB, or a count and one of: {', '.join(names)}."
        )

    @property
    def per_node(self) -> int:
        return 1 if self.name == _SPARK else 8

    def __str__(self) -> str:
        return f"{self.number} x {self.name}"


def lacks_fp8(capability: float | None) -> bool:
    """Whether a GPU is known to have no FP8 arithmetic, as before Ada."""
    return capability is not None and capability < 8.9


def _counted(text: str) -> tuple[int, str]:
    if first := _COUNT.fullmatch(text):
        return int(first[1] or first[3]), first[2] or first[4] or ""
    last = _COUNT_LAST.fullmatch(text)
    return (int(last[2]), last[1]) if last else (1, text)


def _bare(name: str) -> str:
    return _NOT_OF_NAME.sub("", name.lower())
