"""The options of the decode runtime, and of `generate`."""

from dataclasses import dataclass

from mlaquant.config.general import DeviceConfig, TrustConfig
from mlaquant.config.options import Config, Section, option
from mlaquant.utils.errors import InputError


@dataclass(frozen=True, kw_only=True)
class RuntimeConfig(Config):
    """How the runtime decodes."""

    draft: str | None = option(
        Section.DECODING,
        "Decode speculatively, and report the acceptance rate. The draft is the MTP layer, a second model, or an "
        "EAGLE-3, DFlash or DSpark in the speculators format.",
        metavar="mtp|CHECKPOINT",
        blank=False,
    )
    draft_tokens: int | None = option(
        Section.DECODING,
        "Tokens that the draft proposes at a time. [default: 1 for mtp, as its config says, or 3]",
        ge=1,
    )
    context_parallel: int = option(Section.DECODING, "Ranks to shard the KV cache over.", default=1, ge=1, le=64)
    gpu_experts: int | None = option(
        Section.DECODING, "Experts of a layer to keep on the GPU; the rest run on the CPU.", ge=0
    )
    batch_size: int = option(Section.DECODING, "Prompts to decode together.", default=32, ge=1)

    @property
    def drafts_by_mtp(self) -> bool:
        return str(self.draft).lower() == "mtp"


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(Config):
    """How a token is chosen from the logits."""

    temperature: float = option(Section.PROMPT, "Sample at this temperature; 0 is greedy.", default=0.0, ge=0)
    top_p: float = option(
        Section.PROMPT, "Sample from the likeliest tokens that hold this share.", default=1.0, gt=0, le=1
    )
    top_k: int | None = option(Section.PROMPT, "Sample from this many of the likeliest tokens.", ge=1)
    seed: int = option(Section.PROMPT, "The same seed samples the same answer.", default=0, ge=0)


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(SamplingConfig, RuntimeConfig, DeviceConfig, TrustConfig):
    max_tokens: int = option(Section.PROMPT, "The longest answer.", default=256, ge=1)
    chat: bool = option(
        Section.PROMPT, "Put the prompt into the model's chat template, as the user's message.", default=False
    )
    system: str | None = option(Section.PROMPT, "A system message, with --chat.", metavar="TEXT")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.temperature and (self.top_k is not None or self.top_p != 1):
            raise InputError("--top-k and --top-p need a --temperature above 0. Without one, decoding is greedy.")
        if self.system is not None and not self.chat:
            raise InputError("--system needs --chat.")
