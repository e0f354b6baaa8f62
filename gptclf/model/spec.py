"""All that is needed, besides its weights, to rebuild a classifier on its base."""

from pydantic import Field

from gptclf.config import Method
from gptclf.model.encoding import Encoding
from gptclf.schema import Schema


class Spec(Schema):
    method: Method
    labels: list[str] = Field(min_length=2)  # in class order
    encoding: Encoding
    depth: int = Field(gt=0)  # blocks that the state under `out_head` has passed
    rank: int = 0  # of the adapters
    readout_from: int = 0  # the token whose embedding readout's own token starts as
    # Depths of the frozen features under `pool_head`. With none, there is no such head.
    mean_at: tuple[int, ...] = ()
    last_at: tuple[int, ...] = ()
