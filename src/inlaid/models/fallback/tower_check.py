"""At load, these checks compare the assembled model with `transformers`' own forward pass, outside the decoder.

They cost a few small items through the tower, whatever the size of the decoder, which has a check of its own.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from inlaid.models.base import Model
from inlaid.models.fallback.expander import Expander
from inlaid.models.fallback.items import PIXEL_NAMES
from inlaid.models.fallback.tower import DecoderInputs, Tower

# These bound the error of a span or of a run of text, relative to its size. Batching reorders sums in 16 bits.
FLOAT32_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.1
MAX_TOLERANCE = 0.4  # Rows that are out of order, or those of another item, differ by far more.


def check_tower(model: Model, tower: Tower, expanders: Sequence[Expander], *, with_text: bool) -> None:
    """Take each reference from the tower as `transformers` made it, then give it faster kernels, and compare."""
    references = [_reference(tower, expander) for expander in expanders]
    tower.use_faster_kernels()
    for expander, (expected, tolerance) in zip(expanders, references, strict=True):
        _check_items(model, expander, expected, tolerance, with_text=with_text)


def _reference(tower: Tower, expander: Expander) -> tuple[DecoderInputs, float]:
    """Return what the decoder gets for the whole sample prompt, and how far an item's rows may be from that.

    Some trained towers magnify rounding many times, so in 16 bits the tolerance follows what rounding the pixels does.
    """
    inputs = expander.sample_inputs()
    expected = tower.decoder_inputs(inputs)
    if expected.rows.dtype == torch.float32:
        return expected, FLOAT32_TOLERANCE
    factor = 1 + torch.finfo(expected.rows.dtype).eps
    nudged = {name: factor * tensor if name in PIXEL_NAMES else tensor for name, tensor in inputs.items()}
    own_error = _relative_error(tower.decoder_inputs(nudged).rows, expected.rows)
    return expected, min(max(HALF_TOLERANCE, 2 * own_error), MAX_TOLERANCE)


def _check_items(
    model: Model, expander: Expander, expected: DecoderInputs, tolerance: float, *, with_text: bool
) -> None:
    """Check that items which were encoded apart, and put between text, give the decoder what the whole prompt does."""
    prompt = expander.sample_prompt()
    name = expander.modality.label
    if expected.rows.shape != (len(prompt), model.embed_width):
        raise ValueError(
            f"its decoder gets rows of shape {tuple(expected.rows.shape)} for a sample {name} prompt, "
            f"and Inlaid's would get {(len(prompt), model.embed_width)}"
        )

    embeds = model.encode([span.media for span in prompt.spans])
    if len(embeds) != sum(span.length for span in prompt.spans):
        raise ValueError(f"its tower gives {len(embeds)} rows for a sample {name}, which isn't one for each token")
    for span, rows in zip(prompt.spans, embeds.split([span.length for span in prompt.spans]), strict=True):
        _check_close(f"rows for a sample {name}", rows, expected.rows[span.start : span.end], tolerance)
    if with_text:
        is_text = prompt.is_text()
        text_rows = model.embed(torch.tensor(prompt.token_ids[is_text], device=embeds.device))
        _check_close(f"rows for text beside a sample {name}", text_rows, expected.rows[is_text, : model.hidden_size])

    counted = np.arange(len(prompt))[:, None]
    expected_positions = counted if expected.positions is None else expected.positions.cpu().numpy()
    if not np.allclose(prompt.positions_between(0, len(prompt)), expected_positions, rtol=0, atol=1e-3):
        raise ValueError(f"the positions in a sample {name} prompt aren't those of transformers' own forward pass")


def check_head(model: Model, tower: Tower, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    """Check that the model does nothing to its logits that Inlaid doesn't, such as scaling or masking them."""
    generator = torch.Generator().manual_seed(0)
    # Some are large, so that a soft cap shows.
    hidden = torch.randn(2, model.hidden_size, generator=generator) * torch.tensor([[1], [32]])
    hidden = hidden.to(weight.device, dtype)
    expected = tower.logits(hidden, weight, bias)
    logits = model.logits(hidden)
    if logits.shape != expected.shape:
        raise ValueError(f"it has {expected.shape[-1]} logits, and a vocabulary of {logits.shape[-1]}")
    _check_close("logits", logits, expected)


def _relative_error(values: Tensor, expected: Tensor) -> float:
    return float((values.double() - expected.double()).norm() / expected.double().norm())


def _check_close(subject: str, values: Tensor, expected: Tensor, tolerance: float | None = None) -> None:
    tolerance = tolerance or (FLOAT32_TOLERANCE if expected.dtype == torch.float32 else HALF_TOLERANCE)
    error = _relative_error(values, expected)
    if not error <= tolerance:  # This is true of NaN too.
        raise ValueError(f"the {subject} differ from those of transformers' own forward pass, by {error:.1%}")
