import pytest
import torch
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RMSNorm

from mlaquant.layerwise.patches import fuse_rms_norm


class ShiftedRMSNorm(DeepseekV3RMSNorm):
    def forward(self, hidden):
        return super().forward(hidden) + super().forward(hidden) / self.weight


@pytest.mark.parametrize("kind, fused", [(DeepseekV3RMSNorm, True), (ShiftedRMSNorm, False)])
def test_a_norm_is_fused_only_if_that_computes_the_same(kind, fused):
    torch.manual_seed(0)
    with torch.device("meta"):
        norm = kind(64, eps=0.1)
    fuse_rms_norm(norm)
    norm.load_state_dict({"weight": torch.rand(64) + 0.5}, assign=True)
    hidden = torch.randn(3, 5, 64)
    assert ("forward" in vars(norm)) == fused
    torch.testing.assert_close(norm(hidden), kind.forward(norm, hidden))
