"""A fallback tower's layers get faster forms only where those compute the same."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VLRMSNorm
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


def test_padded_layers_and_fused_norms_give_the_same_rows():
    torch.manual_seed(0)
    original = nn.Sequential(Qwen2_5_VLRMSNorm(16), nn.Linear(16, 35), nn.Linear(35, 8, bias=False), nn.Linear(8, 8))
    nn.init.normal_(original[0].weight)
    faster = copy.deepcopy(original)
    use_faster_layers(faster)
    assert ["forward" in vars(layer) for layer in faster] == [True, True, True, False]
    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(faster(x), original(x))
    torch.testing.assert_close(faster.state_dict(), original.state_dict())
    assert faster[1](x).is_contiguous()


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
