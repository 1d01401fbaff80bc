"""These helpers run recurrent layers without an engine, and compute the gated delta rule in float64."""

import numpy as np
import torch
import torch.nn.functional as F

from inlaid.kernels.backend import uses_triton
from inlaid.kernels.recurrent.operands import DeltaInputs, DeltaWeights
from inlaid.kernels.recurrent.state import NO_STATE, StateCache, StateLayout, StateMetadata, StateSequences


class StatePool:
    """A pool has a table for each of `num_states` states, on scattered blocks that are full of NaN."""

    def __init__(self, sizes, num_states, device, rows_per_plane=5, num_planes=3, first_row=7):
        self.first_row = first_row
        self.num_rows = sizes.num_state_rows
        self.table_size = -(-(first_row + self.num_rows + 2) // (rows_per_plane * num_planes))
        num_blocks = num_states * self.table_size
        self.layout = StateLayout(rows_per_plane, num_planes, (num_blocks + 1) * rows_per_plane)
        self.memory = torch.full((num_planes * self.layout.plane_stride, sizes.key_size), torch.nan, device=device)
        self.blocks = np.random.default_rng(0).permutation(num_blocks)

    def rows_of(self, state):
        table = self.blocks[state * self.table_size :]
        return torch.from_numpy(self.layout.memory_rows(table, self.first_row + np.arange(self.num_rows)))

    def step(self, sequences, *, is_in_graph=False, is_deterministic=False):
        """Return a step's cache. Each sequence is (tokens, its source state or None, {token: state stored to})."""
        records = []
        stores = []
        for length, source, stored in sequences:
            records.append((len(stores) if length else 0, length, self._table(source)))
            stores += [self._table(stored.get(token)) for token in range(length)]
        host = StateSequences(np.array(records), np.array(stores), self.blocks)
        tensors = [torch.tensor(array, dtype=torch.int32, device=self.memory.device) for array in host]
        if is_in_graph and uses_triton(self.memory.device):  # A replay has other values than the capture had.
            host = StateSequences(*map(np.zeros_like, host))
        metadata = StateMetadata(*tensors, host, is_in_graph, is_deterministic, {})
        return StateCache(self.memory, self.layout, self.first_row, metadata)

    def _table(self, state):
        return NO_STATE if state is None else state * self.table_size


def random_weights(sizes, device):
    """Return weights whose heads range from hardly forgetting to forgetting nearly all at each token."""
    return DeltaWeights(
        sizes,
        conv=0.5 * torch.randn(sizes.conv_width, sizes.conv_channels, device=device),
        decay_rates=torch.logspace(-2.5, 0.5, sizes.num_value_heads, device=device),
        dt_bias=torch.randn(sizes.num_value_heads, device=device),
        norm=1 + 0.3 * torch.randn(sizes.value_size, device=device),
        norm_eps=1e-3,
    )


def random_projections(sizes, num_tokens, dtype, device):
    width = sizes.conv_channels + sizes.value_channels + 2 * sizes.num_value_heads
    return torch.randn(num_tokens, width, device=device).to(dtype)


def split_projections(sizes, projections):
    heads = sizes.num_value_heads
    return DeltaInputs(*projections.split([sizes.conv_channels, sizes.value_channels, heads, heads], 1))


def reference(projections, weights):
    """Return the output for a whole sequence, and the delta rule's matrix after it as [value channels, key size]."""
    sizes = weights.sizes
    qkv, z, b, a = split_projections(sizes, projections.double())
    padded = F.pad(qkv.T, (sizes.conv_width - 1, 0))
    qkv = F.silu(F.conv1d(padded, weights.conv.double().T[:, None], groups=sizes.conv_channels)).T
    q, k, v = qkv.split([sizes.key_channels, sizes.key_channels, sizes.value_channels], 1)
    group = sizes.num_value_heads // sizes.num_key_heads
    q, k = (x.unflatten(1, (-1, sizes.key_size)).repeat_interleave(group, 1) for x in (q, k))
    q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    v = v.unflatten(1, (-1, sizes.value_size))
    decays = (-weights.decay_rates.double() * F.softplus(a + weights.dt_bias)).exp()
    betas = b.sigmoid()
    state = qkv.new_zeros(sizes.num_value_heads, sizes.value_size, sizes.key_size)
    outputs = []
    for t in range(len(qkv)):
        state = state * decays[t, :, None, None]
        error = v[t] - (state * k[t, :, None]).sum(2)
        state = state + (betas[t, :, None] * error)[:, :, None] * k[t, :, None]
        outputs.append((state * q[t, :, None]).sum(2) / sizes.key_size**0.5)
    out = F.rms_norm(torch.stack(outputs), (sizes.value_size,), weights.norm.double(), weights.norm_eps)
    return out.flatten(1) * F.silu(z), state.flatten(0, 1)
