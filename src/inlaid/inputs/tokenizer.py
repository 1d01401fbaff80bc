"""Tokenises a rendered chat so that what users wrote stays text, even where it spells a special token."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from inlaid.errors import InvalidRequest


class PromptTokenizer:
    """`escape` breaks each special token's spelling with a secret mark, which passes through the template.

    `encode` then knows that the unbroken ones are the template's. Where nothing was broken, as in nearly every
    prompt, the result is simply the model's own tokenizer's.
    """

    def __init__(self, tokenizer: Any, placeholders: Sequence[str]) -> None:
        """`placeholders` are escaped too, though they may not be tokens."""
        self._tokenizer: Tokenizer = tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        added = self._tokenizer.get_added_tokens_decoder()
        self._specials = {token.content: (token_id, token) for token_id, token in added.items() if token.special}
        spellings = [*self._specials, *placeholders]
        self._special = re.compile(_any_of(list(self._specials)))
        self._special_start = re.compile(f"(?={_any_of(spellings)})(.)", re.DOTALL)
        self._beginnings = {spelling[:length] for spelling in spellings for length in range(1, len(spelling))}
        self._longest = max(map(len, spellings), default=0)
        self._mark = f"{secrets.randbits(128):039d}"  # digits, which no filter of a template changes
        self.secret_placeholder = f"<{secrets.randbits(128)}>"  # for what has no placeholder of its own
        # In characters, with room for a mark. It lets a huge text be refused without being tokenised.
        self.max_token_length = max(map(len, self._tokenizer.get_vocab())) + len(self._mark)
        # Some tokenizers add a space at the very start, so later runs of text are encoded behind a special token.
        self._lead = next((text for text, (_, token) in self._specials.items() if not token.rstrip), "")
        probe = self._tokenizer.encode("a")
        own = [index for index, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe)]
        self.special_edges: tuple[list[int], list[int]] = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]

    def escape(self, text: str) -> str:
        escaped = self._special_start.sub(lambda match: match[1] + self._mark, text)
        # The next part of the message could finish a spelling that this one begins.
        end = len(escaped.rstrip())
        if any(escaped[start:end] in self._beginnings for start in range(max(0, end - self._longest), end)):
            return escaped[:end] + self._mark + escaped[end:]
        return escaped

    def encode(self, text: str, *, begins_prompt: bool) -> list[int]:
        if self._lead and not begins_prompt:
            return self.encode(self._lead + text, begins_prompt=True)[1:]
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(
                f"The prompt isn't valid Unicode: it has the lone surrogate {text[error.start]!a}."
            ) from error
        if self._mark not in text:
            return _encode(self._tokenizer, text)
        tokenizer, real_ids = self._aliased
        text = "".join(self._special.sub(lambda match: self._alias(match[0]), run) for run in text.split(self._mark))
        return [real_ids.get(token_id, token_id) for token_id in _encode(tokenizer, text)]

    def _alias(self, spelling: str) -> str:
        return f"\x00{self._mark}:{self._specials[spelling][0]}\x00"

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that knows each special token only by a secret alias, and the real id of each alias."""
        tokenizer = Tokenizer.from_str(self._tokenizer.to_str())
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens([
            AddedToken(self._alias(spelling), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            for spelling, (_, token) in self._specials.items()
        ])  # fmt: skip
        aliases = {token.content: token_id for token_id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {aliases[self._alias(text)]: real for text, (real, _) in self._specials.items()}


def _any_of(spellings: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, this lets go of the GIL.
    return tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
