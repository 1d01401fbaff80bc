"""What a caller passes from one worker of a split to the next."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import pybase64

from inlaid.errors import InvalidRequest, brief, check_integer, check_mapping

CONTEXT_ONLY, GENERATION_ONLY = "context_only", "generation_only"
REQUEST_TYPES = (CONTEXT_ONLY, GENERATION_ONLY, "context_and_generation")
HASH_WORDS = 8


@dataclass(kw_only=True)
class DisaggregatedParams:
    """Take it from an output, set its `request_type`, and leave the rest as it is."""

    request_type: str | None = None
    first_gen_tokens: list[int] | None = None
    ctx_request_id: int | None = None
    opaque_state: bytes | None = None
    draft_tokens: list[int] | None = None
    multimodal_embedding_handles: list[dict[str, Any]] | None = None
    multimodal_hashes: list[list[int]] | None = None
    mrope_position_ids_handle: dict[str, Any] | None = None
    mrope_position_deltas_handle: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if (kind := self.request_type) is not None:
            if not isinstance(kind, str) or kind.lower() not in REQUEST_TYPES:
                raise InvalidRequest(f"request_type must be one of {', '.join(REQUEST_TYPES)}, not {brief(kind)}.")
            self.request_type = kind.lower()
        for name, expected in (
            *((name, list | tuple) for name in ("first_gen_tokens", "draft_tokens", "multimodal_hashes")),
            ("multimodal_embedding_handles", list | tuple),
            ("mrope_position_ids_handle", Mapping),
            ("mrope_position_deltas_handle", Mapping),
            ("ctx_request_id", int),
            ("opaque_state", bytes),
        ):
            if (value := getattr(self, name)) is not None and not isinstance(value, expected):
                raise InvalidRequest(f"{name} can't be {brief(value)}.")
        if self.draft_tokens:
            raise InvalidRequest("draft_tokens must be empty, since there is no speculative decoding.")
        for token_id in self.first_gen_tokens or ():
            check_integer("Each of first_gen_tokens", token_id, 0)

        handles, hashes = self.multimodal_embedding_handles, self.multimodal_hashes
        if handles is not None and not (handles and all(isinstance(each, Mapping) for each in handles)):
            raise InvalidRequest("multimodal_embedding_handles must be one or more dicts, or None.")
        if hashes is not None and len(hashes) != len(handles or ()):
            raise InvalidRequest(f"There are {len(hashes)} multimodal_hashes but {len(handles or ())} handles.")
        for words in hashes or ():
            if not (isinstance(words, list | tuple) and [type(each) for each in words] == [int] * HASH_WORDS):
                raise InvalidRequest(f"Each of multimodal_hashes must be {HASH_WORDS} integers, not {brief(words)}.")

    @property
    def holds_a_lease(self) -> bool:
        return bool(self.opaque_state or self.multimodal_embedding_handles)

    def to_dict(self) -> dict[str, Any]:
        """Of JSON's types."""
        state = self.opaque_state
        return asdict(self) | {"opaque_state": None if state is None else pybase64.b64encode_as_string(state)}

    @classmethod
    def from_dict(cls, given: Mapping[str, Any]) -> "DisaggregatedParams":
        values = copy.deepcopy(dict(check_mapping("disaggregated_params", given, [each.name for each in fields(cls)])))
        if isinstance(state := values.get("opaque_state"), str):
            try:
                values["opaque_state"] = pybase64.b64decode(state, validate=True)
            except ValueError:
                raise InvalidRequest("opaque_state isn't valid base64.") from None
        return cls(**values)
