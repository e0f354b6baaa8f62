"""The method `few-shot`: a question follows the text, and linear heads read the frozen base.

The heads are fitted in training/few_shot.py, from the classes' names and any labelled rows.
"""

from gptclf.classifiers.base import FrozenBody

# It makes the base sum a text up in one state, as in Jiang et al., arXiv:2307.16645.
QUESTION = '\nThis text means in one word: "'


class FewShot(FrozenBody):
    @classmethod
    def depths_to_pool(cls, layers: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        mean_at, last_at = super().depths_to_pool(layers)
        return mean_at, tuple(sorted({*last_at, layers - 1, layers}))
