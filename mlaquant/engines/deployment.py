"""What an engine is asked to load."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from mlaquant.engines.support import Support, support_for
from mlaquant.formats.fp8 import FP8
from mlaquant.formats.scheme import Scheme
from mlaquant.models import Architecture, Role


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A checkpoint's quantization, and how an engine is to spread it over ranks."""

    architecture: Architecture
    scheme: Scheme
    """That of the first packed experts, or else of the first quantized matrix. In a mix, only its layout counts."""
    quantized: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """The matrices with packed codes, as (outputs, inputs). Expert 0 may stand for its layer."""
    schemes: Mapping[str, Scheme] = field(default_factory=dict)
    """Of each of those."""
    in_fp8: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    other_formats: bool = False
    """Whether some matrices are packed in a way that neither of those two holds, such as MXFP4."""
    plain_experts: tuple[str, ...] = ()
    """The `....experts` modules of the decoder that stay unquantized."""
    mixed_experts: bool = False
    """Whether the decoder's layers differ in the format of their experts."""
    hides_shared: bool = False
    """Whether SGLang may not see from the config that shared and routed experts are quantized differently."""
    kv_cache: bool = False
    has_mtp: bool = False
    """Whether it has an MTP layer's tensors, in a form that engines build."""
    tp: int = 1
    """The ranks that share one replica of attention."""
    ep: int = 1
    """The ranks, or groups of ranks, that the experts are dealt to."""
    eplb: bool = False
    redundant: int = 0
    """The slots that a split has for replicas."""
    capability: float | None = None
    """The GPUs' compute capability, where --fit names them."""

    @cached_property
    def parts(self) -> list["Deployment"]:
        """One for each scheme of the packed matrices, which has only those in `quantized`."""
        found: dict[Scheme, dict[str, tuple[int, ...]]] = {}
        for module, shape in self.quantized.items():
            found.setdefault(self.schemes[module], {})[module] = shape
        return [replace(self, scheme=scheme, quantized=shapes) for scheme, shapes in found.items()]

    @property
    def is_mix(self) -> bool:
        """Whether it has several schemes, apart from FP8 outside the routed experts."""
        return len(self.parts) + bool(self.fp8_experts) > 1

    @property
    def only_fp8(self) -> bool:
        """Whether it has FP8 alone, and not as DeepSeek's releases declare that."""
        return self.scheme.format is FP8

    def with_only(self, shapes: Mapping[str, tuple[int, ...]], scheme: Scheme) -> "Deployment":
        """With these matrices in a scheme, and no others quantized."""
        packed = shapes if scheme.is_quantized and scheme.format is not FP8 else {}
        in_fp8 = shapes if scheme.format is FP8 else {}
        return replace(self, scheme=scheme, quantized=packed, schemes=dict.fromkeys(packed, scheme), in_fp8=in_fp8)

    def scheme_of(self, module: str) -> Scheme | None:
        return FP8.scheme(self.scheme.layout) if module in self.in_fp8 else self.schemes.get(module)

    @property
    def support(self) -> Support:
        return support_for(self.scheme.format)

    @property
    def lacks_hopper(self) -> bool:
        """Whether its format is for Hopper, and the GPUs are known to be others."""
        return self.support.is_for_hopper and self.capability not in (None, 9.0)

    @property
    def ranks(self) -> int:
        return max(self.tp, self.ep)

    @property
    def routed(self) -> list[str]:
        return self.having(Role.EXPERT)

    @property
    def fp8_experts(self) -> list[str]:
        return [module for module in self.in_fp8 if self.architecture.role(module) is Role.EXPERT]

    @property
    def kv_heads(self) -> int:
        """0 for MLA, which has none to divide."""
        return 0 if self.architecture.family.is_mla else self.architecture.config.number("num_key_value_heads")

    @property
    def speculates(self) -> bool:
        return self.has_mtp and self.architecture.family.speculates(self.architecture)

    @property
    def drafts(self) -> list[str]:
        """The quantized matrices of the MTP layers."""
        return [module for module in self.quantized if self.architecture.mtp_prefix(module)]

    def having(self, role: Role) -> list[str]:
        return [module for module in self.quantized if self.architecture.role(module) is role]

    def ranks_sharing(self, module: str, mlp_ranks: int, expert_ranks: int) -> int:
        """Into how many different parts a matrix is cut. With more ranks than KV heads, those are repeated."""
        if module.endswith((".k_proj", ".v_proj")):
            return min(self.tp, self.kv_heads or self.tp)
        by_role = {Role.EXPERT: expert_ranks, Role.SHARED: mlp_ranks, Role.DENSE: mlp_ranks}
        linear = self.architecture.linear(module)
        return by_role.get(linear.role, self.tp) if linear else self.tp
