"""The one path from a user's text to a classifier's tokens, for training and serving alike."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from gptclf.schema import Schema
from gptclf.text import FIELD_SEPARATOR, nfc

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
    # Whether an empty field keeps its line. Versions up to 0.3.0 were trained without it.
    keep_empty_fields: bool = False

    def encode(self, tokenizer: "Tokenizer", text: str) -> Encoded:
        """Each field starts a line. If they do not all fit, the longest are cut first."""
        fields = text.split(FIELD_SEPARATOR)
        if self.keep_empty_fields:
            fields = [field.strip() for field in fields]
            joined = "\n".join(fields)
        else:
            fields = [field for field in fields if field]
            joined = "\n".join(fields).strip()
        tokens, cut = tokenizer.encode_start(self.prefix + joined, self.max_tokens, _normalize)
        if cut and len(fields) > 1:
            first, *later = map(str.strip, fields)
            lines = [self.prefix + first, *(f"\n{field}" for field in later)]
            tokens = _cut_longest(tokenizer, lines, self.max_tokens)
        return Encoded([self.start_token, *tokens], cut)


def _normalize(text: str) -> str:
    return nfc(text.replace("\r\n", "\n").replace("\r", "\n"))


def _cut_longest(tokenizer: "Tokenizer", lines: list[str], room: int) -> list[int]:
    """Give the lines equal shares of the room. What a short one leaves goes to the others."""
    kept: list[list[int]] = [[] for _ in lines]
    long = list(range(len(lines)))
    while long:
        share, remainder = divmod(room, len(long))
        short = set()
        for turn, at in enumerate(long):
            most = share + 1 if turn < remainder else share
            kept[at], cut = tokenizer.encode_start(lines[at], most, _normalize)
            if not cut:
                short.add(at)
        if not short:
            break
        room -= sum(len(kept[at]) for at in short)
        long = [at for at in long if at not in short]
    return [token for tokens in kept for token in tokens]
