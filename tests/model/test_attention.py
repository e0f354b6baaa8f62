import pytest
import torch

from gptclf.model.attention import Lines, masked
from gptclf.model.device import CPU


@pytest.mark.parametrize("length", [5, 64, 65, 240, 300])
@pytest.mark.parametrize("groups", [2, 4])
def test_lines_attend_as_under_a_mask_and_as_each_does_alone(length, groups):
    torch.manual_seed(0)
    rows = 20 * length
    q, kv = torch.randn(rows, 4, 64), torch.randn(rows, 2, groups, 64)
    lines = torch.arange(rows).view(-1, length).tolist()
    together = Lines.of(lines, rows, CPU).attend(q, kv)[:length]
    q, kv = q[:length], kv[:length]
    torch.testing.assert_close(together, Lines.of(lines[:1], length, CPU).attend(q, kv))
    earlier = torch.ones(length, length, dtype=torch.bool).tril()
    torch.testing.assert_close(together, masked(earlier, q, kv))
