"""Turns tokens into text one at a time, at a cost that does not grow with the text."""

import codecs
from collections.abc import Container, Sequence

from gptclf.model.tokenizer import Tokenizer


class Detokenizer:
    """Its `text` is what `Tokenizer.decode` gives, up to the first stop string.

    One thread may add tokens while another reads.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        continuing: bool = False,
        shown: Container[int] = (),
    ) -> None:
        """Of the special tokens, only those that are `shown` have a text."""
        self.tokenizer = tokenizer
        self.stop = stop
        self.text = ""
        self.offsets: list[int] = []  # where each token starts in the text
        self.stopped = False  # whether a stop string has come
        self._hidden = {token for token in tokenizer.special.values() if token not in shown}
        self._begun = continuing
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int, *, last: bool = False) -> None:
        """A character's bytes can span tokens. It is held back until they are all there."""
        piece = b"" if token in self._hidden else self.tokenizer.bytes_of(token)
        if piece and not self._begun:
            self._begun = True
            if not self.tokenizer.decode([token]).startswith(" "):
                piece = piece.removeprefix(b" ")  # SentencePiece starts every text with a space
        known = len(self.text)
        text = self.text + self._utf8.decode(piece, last)
        places = [text.find(stop, max(known - len(stop) + 1, 0)) for stop in self.stop]
        end = min((at for at in places if at >= 0), default=None)
        self.offsets.append(known)
        self.text, self.stopped = text[:end], end is not None


def without_beginning_of(markers: Sequence[str], text: str) -> str:
    """Take off the end of the text, if more text could turn that end into one of the markers."""
    begun = (n for one in markers for n in range(1, len(one)) if text.endswith(one[:n]))
    return text[: len(text) - max(begun, default=0)]
