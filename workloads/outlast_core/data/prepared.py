"""A job's data once it is listed, checked and tokenised. Recorded in the output."""

from outlast_api.schema import Record


class TokenizerInfo(Record):
    """The job's tokenizer, kept in `OUTPUT/tokenizer/` as `transformers` loads it."""

    size: int
    begin_id: int | None
    end_id: int


class PreparedData(Record):
    sequence_length: int
    mask_between_documents: bool = False
    tokenizer: TokenizerInfo | None = None
