"""The one path from a user's text to a classifier's tokens, for training and serving alike."""

import unicodedata
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from gptclf.schema import Schema

if TYPE_CHECKING:
    from gptclf.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class Encoded:
    tokens: list[int]
    truncated: bool


class Encoding(Schema):
    """Stored with each classifier, so that later defaults cannot change how it reads."""

    start_token: int  # takes the outsized first position, so that no word has to
    prefix: str = " "  # the first word then has the same tokens as it would in mid-sentence
    unicode_form: Literal["NFC"] = "NFC"
    keep: Literal["start"] = "start"
    max_tokens: int = Field(gt=0)  # of the text, without the start token

    def encode(self, tokenizer: "Tokenizer", text: str) -> Encoded:
        text = text.strip().replace("\r\n", "\n").replace("\r", "\n")
        text = unicodedata.normalize(self.unicode_form, text)
        tokens, truncated = tokenizer.encode_start(self.prefix + text, self.max_tokens)
        return Encoded([self.start_token, *tokens], truncated)
