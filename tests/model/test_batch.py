from hypothesis import given
from hypothesis import strategies as st

from gptclf.backends import CPU
from gptclf.model.batch import in_batches, pack

TEXTS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), min_size=1, max_size=20)


@given(TEXTS)
def test_there_is_one_row_for_each_distinct_beginning_and_none_for_padding(texts):
    batch = pack(texts, CPU)
    tokens = batch.tokens
    assert len(tokens) == len({tuple(t[: n + 1]) for t in texts for n in range(len(t))})
    for text, line in zip(texts, batch.grid, strict=True):
        assert tokens[line[: len(text)]].tolist() == text
        assert batch.positions[line[: len(text)]].tolist() == list(range(len(text)))


@given(TEXTS, st.integers(1, 40))
def test_batches_hold_every_text_once_and_respect_the_limit(texts, most):
    groups = list(in_batches(texts, most))
    assert sorted(index for group in groups for index in group) == list(range(len(texts)))
    assert all(len(g) == 1 or len(g) * max(len(texts[i]) for i in g) <= most for g in groups)
