"""The mixture-of-experts layer."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from inlaid.kernels.experts import TILINGS, run_experts
from inlaid.kernels.matmul import float32_product
from inlaid.kernels.routing import MAX_UNGROUPED_ROWS, Routing, Rule, route
from inlaid.layers.batch import Batch
from inlaid.layers.weights import Weights
from inlaid.prompt import Modality


class Router:
    """The checkpoint's `gate`, but for the modalities that have one of their own in `others`."""

    def __init__(
        self, weights: Weights, width: int, rule: Rule, others: Mapping[Modality, str] = {}, bias_name: str = ""
    ) -> None:
        names, self.rule = list(dict.fromkeys(["gate", *others.values()])), rule
        self.matrix = torch.cat([weights.take(f"{name}.weight", rule.num_experts, width) for name in names])
        self.biases = self.by_modality = None
        if bias_name:
            self.biases = torch.stack(
                [weights.borrow(f"{name}.{bias_name}", rule.num_experts) for name in names]
            ).float()
        if others:
            indices = [names.index(others.get(modality, "gate")) for modality in sorted(Modality)]
            self.by_modality = torch.tensor(indices, dtype=torch.int32, device=weights.device)

    def __call__(self, x: Tensor, modalities: Tensor) -> Routing:
        # In float32, since 16 bits would make ties, and break them differently in each batch.
        logits = float32_product(x, self.matrix)
        routers = None if self.by_modality is None else self.by_modality.index_select(0, modalities)
        return route(logits, self.rule, routers, self.biases)


class Experts:
    def __init__(
        self,
        weights: Weights,
        width: int,
        inner: int,
        router: Router,
        shared: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`inner` is the width of this rank's part. `shared` is an expert that every row uses, unweighted."""
        self.route: Callable[[Tensor, Tensor], Routing] = router
        self.shared, rule = shared, router.rule
        self.gate_up, self.down = _read_matrices(weights / "experts", rule.num_experts, width, inner)
        if self.down.is_cuda:  # compile each tiling now, since a rehearsal meets only some
            bounds = [most * rule.num_experts // rule.num_chosen for most in list(TILINGS)[:-1]]
            for num_rows in (1, *(bound + 1 for bound in (MAX_UNGROUPED_ROWS, *bounds))):
                x = self.down.new_zeros(num_rows, width)
                run_experts(x, self.gate_up, self.down, router(x, x.new_zeros(num_rows, dtype=torch.int32)))

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        mixed = run_experts(x, self.gate_up, self.down, self.route(x, batch.modalities))
        return mixed if self.shared is None else mixed.add_(self.shared(x))


def _read_matrices(weights: Weights, count: int, width: int, inner: int) -> tuple[Tensor, Tensor]:
    """A checkpoint has a tensor for each expert, or one for them all, which may be transposed."""
    shapes = {"gate_up_proj": (count, 2 * inner, width), "down_proj": (count, width, inner)}
    if weights.is_random:
        return weights.take("gate_up_proj", *shapes["gate_up_proj"]), weights.take("down_proj", *shapes["down_proj"])
    if "gate_up_proj" in weights:
        rank, size = weights.shard.rank, weights.shard.size
        whole = {"gate_up_proj": (count, 2 * inner * size, width), "down_proj": (count, width, inner * size)}
        is_upright = all(weights.shape_of(name) == shape for name, shape in whole.items())
        gate_up, down = (
            weights.take(name, *shape) if is_upright else weights.take(name, count, *shape[:0:-1]).mT
            for name, shape in whole.items()
        )
        own = gate_up.unflatten(1, (2, size, inner))[:, :, rank].flatten(1, 2)
        return own.contiguous(), down.unflatten(2, (size, inner))[:, :, rank].contiguous()
    gate_up, down = (torch.empty(shape, device=weights.device, dtype=weights.dtype) for shape in shapes.values())
    for index in range(count):
        gate_up[index, :inner] = weights.borrow(f"{index}.gate_proj.weight", inner, width)
        gate_up[index, inner:] = weights.borrow(f"{index}.up_proj.weight", inner, width)
        down[index] = weights.borrow(f"{index}.down_proj.weight", width, inner)
    return gate_up, down
