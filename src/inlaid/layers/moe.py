"""A mixture-of-experts layer sends each token through a few of its many MLPs."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from inlaid.core.prompt import Modality
from inlaid.kernels.compilation import compile_only
from inlaid.kernels.gemm.operands import LinearWeights
from inlaid.kernels.moe.fused_moe import TILINGS
from inlaid.kernels.moe.routing import MAX_UNGROUPED_TOKENS, Routing, RoutingConfig, route
from inlaid.layers.batch import Batch
from inlaid.layers.expert_weights import load_experts
from inlaid.layers.linear import linear_from_matrix
from inlaid.layers.mlp import SIZE_MULTIPLE, gated_activation
from inlaid.layers.weights import Weights


class Router:
    """A router chooses each token's experts with the checkpoint's gate, or with the gate of the token's modality."""

    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        rule: RoutingConfig,
        modality_gates: Mapping[Modality, str] = {},
        bias_name: str = "",
        *,
        gate_name: str = "gate",
        scales_name: str = "",
    ) -> None:
        """Load the gates. `modality_gates` names the gate of each modality that doesn't use `gate_name`.

        `scales_name` names a tensor with a factor for each expert's weight.
        """
        gate_names = list(dict.fromkeys([gate_name, *modality_gates.values()]))
        self.rule = rule
        weight = torch.cat([weights.take(f"{name}.weight", rule.num_experts, hidden_size) for name in gate_names])
        if rule.has_shared_expert:
            weight = torch.cat((weight, weights.take("shared_expert_gate.weight", 1, hidden_size)))
            weight = F.pad(weight, (0, 0, 0, -len(weight) % SIZE_MULTIPLE))
        # The logits are in float32, since 16 bits would make ties, and break them differently in each batch.
        self.gate = linear_from_matrix(LinearWeights(weight), weights, in_float32=True)
        self.is_deterministic = weights.is_deterministic

        self.biases = None  # [gates, experts]
        if bias_name:
            biases = [weights.borrow(f"{name}.{bias_name}", rule.num_experts) for name in gate_names]
            self.biases = torch.stack(biases).float()

        self.expert_scales = None  # [experts]
        if scales_name:
            self.expert_scales = weights.borrow(scales_name, rule.num_experts).to(torch.float32, copy=True)

        self.gate_by_modality = None  # [modalities]: an index into the gates
        if modality_gates:
            indices = [gate_names.index(modality_gates.get(modality, gate_name)) for modality in sorted(Modality)]
            self.gate_by_modality = torch.tensor(indices, dtype=torch.int32, device=weights.device)

    def __call__(self, hidden_states: Tensor, modalities: Tensor) -> Routing:
        gate_indices = None
        if self.gate_by_modality is not None:
            gate_indices = self.gate_by_modality.index_select(0, modalities)  # [tokens]
        router_logits = self.gate(hidden_states)  # [tokens, gates * experts]
        return route(
            router_logits,
            self.rule,
            gate_indices,
            self.biases,
            expert_scales=self.expert_scales,
            always_groups=self.is_deterministic,
        )


class Experts:
    """This layer sums the weighted outputs of each token's chosen experts, each of which is a gated MLP."""

    def __init__(
        self,
        weights: Weights,
        hidden_size: int,
        intermediate_size: int,
        router: Router,
        shared_expert: Callable[[Tensor], Tensor] | None = None,
        *,
        activation: str = "silu",
    ) -> None:
        """Load the experts. `intermediate_size` is this rank's part. Every token uses `shared_expert`, unweighted."""
        self.route: Callable[[Tensor, Tensor], Routing] = router
        self.shared_expert = shared_expert
        self.rule = router.rule
        gate_up, down = load_experts(weights, self.rule, hidden_size, intermediate_size)
        # This takes the tokens and their routing, and returns the weighted sum of their experts' outputs.
        self.run = gate_up.experts(
            down, self.rule.num_stacked_experts, gated_activation(activation), weights.kernel_options()
        )
        if weights.device.type == "cuda":
            self._compile_tilings(weights, hidden_size)

    def _compile_tilings(self, weights: Weights, hidden_size: int) -> None:
        """Compile for the smallest batch that uses each tiling, since the profile run meets only some of them."""
        bounds = [
            max_tokens_per_expert * self.rule.num_stacked_experts // self.rule.num_choices
            for max_tokens_per_expert in list(TILINGS)[:-1]
        ]
        for bound in (0, MAX_UNGROUPED_TOKENS, *bounds):
            num_tokens = bound + 1
            hidden_states = torch.zeros(num_tokens, hidden_size, dtype=weights.dtype, device=weights.device)
            with compile_only():
                self._run_routed_experts(hidden_states, hidden_states.new_zeros(num_tokens, dtype=torch.int32))

    def _run_routed_experts(self, hidden_states: Tensor, modalities: Tensor) -> Tensor:
        return self.run(hidden_states, self.route(hidden_states, modalities))

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        output = self._run_routed_experts(hidden_states, batch.modalities)  # [tokens, hidden]
        if self.shared_expert is not None:
            output.add_(self.shared_expert(hidden_states))
        return output
