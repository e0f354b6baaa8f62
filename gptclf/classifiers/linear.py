"""The method `linear`: only the heads are trained, and `out_head` reads the frozen last token."""

from gptclf.classifiers.base import FrozenBody


class LinearProbe(FrozenBody):
    @classmethod
    def depths_to_pool(cls, layers: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        mean_at, _ = super().depths_to_pool(layers)
        return mean_at, (layers,)
