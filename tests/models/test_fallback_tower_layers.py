"""A fallback tower's layers get faster forms only where those compute the same."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLMLP, Qwen2_5_VLRMSNorm
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from inlaid.models.fallback.tower_layers import use_faster_layers


class CenteredNorm(Qwen2_5_VLRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class OffsetNorm(Qwen2_5_VLRMSNorm):
    def forward(self, x):
        return super().forward(x) * (1 + 1 / self.weight)


class OuterEpsilonNorm(Qwen2_5_VLRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class ChannelsFirstNorm(Qwen2_5_VLRMSNorm):
    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def test_padded_mlps_and_fused_norms_give_the_same_rows():
    torch.manual_seed(0)
    gated = Qwen2_5_VLMLP(SimpleNamespace(hidden_size=16, intermediate_size=35, hidden_act="silu"), bias=True)
    plain = nn.Sequential(nn.Linear(16, 21), nn.Sigmoid(), nn.Linear(21, 8, bias=False))
    original = nn.Sequential(Qwen2_5_VLRMSNorm(16), gated, plain)
    nn.init.normal_(original[0].weight)
    faster = copy.deepcopy(original)
    use_faster_layers(faster)
    assert "forward" in vars(faster[0])
    assert (faster[1].down_proj.weight.shape, faster[2][0].weight.shape) == ((16, 48), (32, 16))
    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(faster(x), original(x))


@pytest.mark.parametrize(
    "mixer", [nn.Softmax(-1), nn.LayerNorm(21), nn.LayerNorm(21, elementwise_affine=False)], ids=str
)
def test_an_mlp_that_mixes_its_features_is_left_alone(mixer):
    mlp = nn.Sequential(nn.Linear(16, 21), mixer, nn.Linear(21, 8, bias=False))
    before = copy.deepcopy(mlp.state_dict())
    use_faster_layers(mlp)
    torch.testing.assert_close(mlp.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "norm",
    [
        *(kind(16) for kind in (CenteredNorm, OffsetNorm, OuterEpsilonNorm, ChannelsFirstNorm, ConvNextLayerNorm)),
        Zamba2RMSNormGated(16, 4),
    ],
    ids=lambda norm: type(norm).__name__,
)
def test_another_kind_of_norm_is_left_alone(norm):
    use_faster_layers(norm)
    assert "forward" not in vars(norm)
