"""The training loop. A method only decides which of a classifier's parameters are trainable."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gptclf.errors import GptclfError
from gptclf.model.classifier import Classifier
from gptclf.model.gpt import GPT
from gptclf.progress import Reporter
from gptclf.training.cache import FrozenCache
from gptclf.training.records import Settings

WARM_UP = 0.06  # of all steps; the rate then falls linearly to zero
LABEL_SMOOTHING = 0.05
LARGEST_GRADIENT = 1.0


def epochs(
    classifier: Classifier,
    trunk: GPT,
    cache: FrozenCache,
    targets: Tensor,
    rows: Tensor,
    settings: Settings,
    reporter: Reporter,
) -> Iterator[float]:
    """Train on `rows`. After each epoch, yield its mean loss, with the classifier in eval mode."""
    trainable = [p for p in classifier.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, settings.lr, fused=True)
    batches = math.ceil(len(rows) / settings.batch_size)
    steps = settings.epochs * batches
    warm_up = math.ceil(WARM_UP * steps)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda n: min((n + 1) / warm_up, (steps - n) / (steps - warm_up + 1))
    )
    for epoch in range(1, settings.epochs + 1):
        classifier.train()
        total = torch.zeros((), device=trunk.device)
        for done, batch in enumerate(rows[torch.randperm(len(rows))].tensor_split(batches), 1):
            logits = classifier(trunk, cache.take(batch))
            loss = F.cross_entropy(logits, targets[batch], label_smoothing=LABEL_SMOOTHING)
            loss.backward()
            nn.utils.clip_grad_norm_(trainable, LARGEST_GRADIENT, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.detach()
            reporter.progress(f"Epoch {epoch}/{settings.epochs}", done, batches)
        if not all(tensor.isfinite().all() for tensor in (total, *trainable)):
            raise GptclfError(
                f"training diverged in epoch {epoch}: try an --lr below {settings.lr:g}"
            )
        classifier.eval()
        yield total.item() / batches
