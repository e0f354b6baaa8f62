"""A real head for the peers, so that what int8 costs them in accuracy can be seen."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from gptclf.backends import CPU, DTYPES, backend_for
from gptclf.records import hash_json
from gptclf.records.data import Row
from inference.body import Transformers
from inference.convert import Converted
from inference.engines import BUDGETS
from inference.peers import Head, Peer, load_tokenizer

PENALTY = 1e-3


def fitted_head(model: Converted, rows: Sequence[Row], most_tokens: int) -> Head:
    """Logistic regression on the last token's features."""
    file = model.root / f"features-{hash_json([most_tokens, *(r.text for r in rows)])[:16]}.npy"
    if not file.exists():
        runtime = Transformers(model.source, DTYPES[backend_for(CPU).training_precision], CPU)
        peer = Peer(runtime, load_tokenizer(model.folder("tokenizer"), most_tokens), BUDGETS)
        np.save(file, peer.features([row.text for row in rows]))
    features = torch.from_numpy(np.load(file))
    mean, spread = features.mean(0), features.std(0) + 1e-6
    features = (features - mean) / spread
    labels = sorted({row.labels[0] for row in rows})
    targets = torch.tensor([labels.index(row.labels[0]) for row in rows])
    weight = torch.zeros(len(labels), features.shape[1], requires_grad=True)
    bias = torch.zeros(len(labels), requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> float:
        optimizer.zero_grad()
        total = cross_entropy(features @ weight.T + bias, targets) + PENALTY * weight.square().sum()
        total.backward()
        return total.item()

    optimizer.step(loss)
    folded = weight.detach() / spread
    return Head(labels, folded.numpy(), (bias.detach() - folded @ mean).numpy())
