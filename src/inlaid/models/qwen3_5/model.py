"""Qwen3.5, 3.6 and 3.8 mix Gated DeltaNet layers with gated attention, behind Qwen3-VL's vision tower."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from inlaid.core.cache_spec import CacheSpec
from inlaid.core.prompt import Media, Modality
from inlaid.kernels.recurrent.operands import DeltaSizes
from inlaid.layers.attention import Attention, AttentionOptions
from inlaid.layers.gated_delta_net import GatedDeltaNet, recurrent_spec
from inlaid.layers.pixels import CLIP_COLOURS, PLAIN_COLOURS, PixelScaler
from inlaid.layers.weights import Weights
from inlaid.models.checkpoint import Checkpoint
from inlaid.models.decoder import Decoder, FeedForward, Mixer
from inlaid.models.processing import MultiModalProcessor
from inlaid.models.qwen3_5 import files
from inlaid.models.qwen3_5.draft_head import Qwen35DraftHead
from inlaid.models.qwen3_5.experts import build_experts
from inlaid.models.qwen_vl.model import interleaved_axes
from inlaid.models.qwen_vl.processing import Qwen3VideoProcessor, QwenImageProcessor
from inlaid.models.qwen_vl.vision import Qwen3Tower


class Qwen35(Decoder):
    """This class serves the dense models and those with experts. It has a tower if the config describes one."""

    qk_norm = True
    norm_offset = 1.0

    def __init__(self, checkpoint: Checkpoint, weights: Weights) -> None:
        super().__init__(checkpoint, weights)
        self.has_tower = weights.has_towers and files.has_tower(checkpoint)
        if self.has_tower:
            self.scalers = {
                Modality.IMAGE: PixelScaler(checkpoint.image_settings, CLIP_COLOURS, weights),
                Modality.VIDEO: PixelScaler(checkpoint.video_settings, PLAIN_COLOURS, weights),
            }
            self.tower = Qwen3Tower(checkpoint.config.vision_config, weights / files.TOWER_PREFIX)
        head_weights = weights / files.DRAFT_HEAD_PREFIX
        if weights.has_draft_head:
            self._load_draft_head(checkpoint, head_weights.as_stored().without_adapters())
        else:
            head_weights.skip()

    def _load_draft_head(self, checkpoint: Checkpoint, weights: Weights) -> None:
        if not (weights.is_random or "fc.weight" in weights):
            raise ValueError(
                f"{checkpoint.name} has no draft head, whose tensors' names begin with `mtp.`. Fine-tuning often drops "
                "it. Use the speculative method 'ngram' instead."
            )
        files.check_draft_head(checkpoint)
        config = checkpoint.config.get_text_config()
        layer_weights = weights / "layers" / 0
        options = self._attention_options(config, 0)._replace(skips_first_key=True)
        attention = Attention(layer_weights / "self_attn", options, len(self.cache_specs))
        mlp = self._build_mlp(config, layer_weights / "mlp", 0)
        layer = self._assemble_layer(config, layer_weights, attention, mlp)
        self.draft_head = Qwen35DraftHead(config, weights, layer, self.rotaries[None], self.norm_offset, self.head)
        self.cache_specs += [options.cache_spec(self.shard), self.draft_head.state_spec]

    @staticmethod
    def adapt(checkpoint: Checkpoint) -> None:
        files.adapt(checkpoint, keeps_tower=not checkpoint.raw_config.get("language_model_only"))

    @classmethod
    def mm_processors(cls, checkpoint: Checkpoint) -> dict[str, MultiModalProcessor]:
        if not files.has_tower(checkpoint):
            return super().mm_processors(checkpoint)
        return {
            "image": QwenImageProcessor(checkpoint),
            "video": Qwen3VideoProcessor(checkpoint),
            **super().mm_processors(checkpoint),
        }

    @staticmethod
    def tensor_name(stored_name: str) -> str | None:
        return files.tensor_name(stored_name)

    @classmethod
    def tensor_loaders(cls, checkpoint: Checkpoint) -> Mapping[str, Callable[[], Tensor]]:
        loaders = super().tensor_loaders(checkpoint)
        if files.has_tower(checkpoint):
            return loaders
        return {name: load for name, load in loaders.items() if not name.startswith(f"{files.TOWER_PREFIX}.")}

    @staticmethod
    def rotary_axes(config: Any, num_frequencies: int) -> list[int]:
        return interleaved_axes(config.rope_parameters.get("mrope_section", (11, 11, 10)), num_frequencies)

    def _attention_options(self, config: Any, layer_index: int) -> AttentionOptions:
        rotary_dim = int(self.head_size * config.rope_parameters.get("partial_rotary_factor", 1.0))
        return super()._attention_options(config, layer_index)._replace(rotary_dim=rotary_dim, output_gate=True)

    def _cache_spec(self, config: Any, layer_index: int) -> CacheSpec:
        if config.layer_types[layer_index] == files.LINEAR_ATTENTION:
            return recurrent_spec(_delta_sizes(config), self.shard)
        return super()._cache_spec(config, layer_index)

    def _build_mixer(self, config: Any, weights: Weights, layer_index: int) -> Mixer:
        if config.layer_types[layer_index] == files.LINEAR_ATTENTION:
            sizes = _delta_sizes(config)
            return GatedDeltaNet(weights / "linear_attn", layer_index, self.hidden_size, sizes, config.rms_norm_eps)
        return super()._build_mixer(config, weights, layer_index)

    def _build_mlp(self, config: Any, weights: Weights, layer_index: int) -> FeedForward:
        if getattr(config, "num_experts", 0):
            return build_experts(config, weights)
        return super()._build_mlp(config, weights, layer_index)

    def capture_tower_graphs(self, max_patches: int) -> None:
        if self.has_tower:
            self.tower.capture_graphs(max_patches)

    def pixel_values(self, items: Sequence[Media]) -> Tensor:
        return self.scalers[items[0].modality](self.tower.patches(items))

    def encode(self, items: Sequence[Media]) -> Tensor:
        return self.tower(self.pixel_values(items), [item.grid for item in items])


class Qwen35Text(Qwen35):
    """This class serves the decoder alone, and skips a tower if the checkpoint has one."""

    @staticmethod
    def adapt(checkpoint: Checkpoint) -> None:
        files.adapt(checkpoint, keeps_tower=False)


def _delta_sizes(config: Any) -> DeltaSizes:
    return DeltaSizes(
        num_key_heads=config.linear_num_key_heads,
        num_value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
    )
