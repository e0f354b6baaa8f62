import pytest
import torch

from gptclf.backends import CPU
from gptclf.backends.base import Backend
from gptclf.model.attention import Causal


@pytest.mark.parametrize("length", [5, 64, 65, 240, 300])
@pytest.mark.parametrize("groups", [2, 4])
def test_texts_attend_as_under_a_mask_and_as_each_does_alone(length, groups):
    torch.manual_seed(0)
    rows = 20 * length
    q, kv = torch.randn(rows, 4, 64), torch.randn(rows, 2, groups, 64)
    paths = torch.arange(rows).view(-1, length).tolist()
    together = Causal.of_paths(paths, rows, CPU).attend(0, q, kv, 0)[:length]
    q, kv = q[:length], kv[:length]
    torch.testing.assert_close(
        together, Causal.of_paths(paths[:1], length, CPU).attend(0, q, kv, 0)
    )
    earlier = torch.ones(length, length, dtype=torch.bool).tril()
    masked = Backend(CPU).attention(
        q.transpose(0, 1)[None], *kv.permute(1, 2, 0, 3)[:, None], earlier
    )
    torch.testing.assert_close(together, masked[0].transpose(0, 1))
