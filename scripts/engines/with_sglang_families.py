"""`with_sglang`, with the further stand-ins that the other families' classes need."""

# ruff: noqa: E402

import sys
from pathlib import Path
from unittest.mock import MagicMock

sys.path.insert(0, str(Path(sys.prefix, "pins", "sglang")))

import torch
import with_sglang
from sglang.srt.layers import rotary_embedding
from sglang.srt.layers.rotary_embedding import factory


def _no_rotation(*_, **__):
    return MagicMock()


def run(folder: str, flags: list[str], **place) -> dict:
    # The switch of SGLANG_OPT_FP8_WO_A_GEMM, which the summary says to turn off for V4 in BF16.
    deepseek_v4._FP8_WO_A_GEMM = "attn.wo_a" not in Path(folder, "config.json").read_text()
    return with_sglang.run(folder, ["--disable-radix-cache", *flags], **place)


torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": lambda *_, **__: None})
for name in ("get_rope", "get_rope_wrapper", "get_rope_cpu"):
    setattr(factory, name, _no_rotation)
    setattr(rotary_embedding, name, _no_rotation)

from sglang.srt.models import deepseek_v4, mimo_v2

deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels = lambda _: None
mimo_v2.MiMoV2ForCausalLM._fold_attention_value_scale_into_o_proj = lambda _: None  # it would rescale what was loaded
