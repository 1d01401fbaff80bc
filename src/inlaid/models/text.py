"""The text models."""

from inlaid.models.decoder import Decoder


class Llama(Decoder):
    pass


class Qwen2(Decoder):
    qkv_bias = True


class Qwen3(Decoder):
    head_norm = True
