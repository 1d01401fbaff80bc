from dataclasses import dataclass

from torch import Tensor

from inlaid.kernels.paged_attention import PagedPlan


@dataclass(frozen=True, slots=True)
class Batch:
    """A step as flat device tensors. Every row has every field, be it text, media or padding."""

    inputs: Tensor  # [rows, the model's row width]: a token's embedding or a media row
    positions: Tensor  # [rows, 3], float32
    modalities: Tensor  # [rows], values of `Modality`
    slots: Tensor  # [rows]: where each row's keys and values go
    plan: PagedPlan
    caches: list[Tensor]  # one for each of the model's `cache_shapes`: [slots, *shape]
