"""What a caller gets back."""

from dataclasses import dataclass

from inlaid.disaggregated_params import DisaggregatedParams


@dataclass(frozen=True, slots=True)
class Logprob:
    """The model's own log-probability of a token: before temperature, penalties and bias."""

    logprob: float
    rank: int  # 1 is the most likely
    decoded_token: str


@dataclass(kw_only=True)
class CompletionOutput:
    """One of a request's `n` answers."""

    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None  # "stop", "length" or "abort"; None while it runs
    logprobs: list[dict[int, Logprob]] | None


@dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool
    disaggregated_params: DisaggregatedParams | None = None  # for the next worker of a split


@dataclass(frozen=True, slots=True)
class Segment:
    """Some of a transcription, with its place in the recording in seconds."""

    start: float
    end: float
    text: str  # with the space before it, if its language has one
    token_ids: list[int]
    finish_reason: str  # "length" if the model ran out of positions even on a few seconds, as when it repeats itself


@dataclass(kw_only=True)
class Transcription:
    text: str
    language: str  # its code, such as "en"
    duration: float  # in seconds
    segments: list[Segment]
