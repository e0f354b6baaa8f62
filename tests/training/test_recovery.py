import pytest
import torch

from gptclf.backends import CPU
from gptclf.classifiers.base import Classifier
from gptclf.errors import GptclfError, InputError
from gptclf.inference.engine import Engine
from gptclf.progress import SILENT, Reporter
from gptclf.store.folder import Folder
from gptclf.training import checkpoints
from gptclf.training.checkpoints import Checkpoints
from tests.support import METHODS, Listener, same_weights, train

pytestmark = pytest.mark.slow


class Killer(Reporter):
    def __init__(self, *moment):
        self.moment = moment

    def progress(self, task, done, total):
        if (task, done) == self.moment:
            raise KeyboardInterrupt


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("epoch", "seconds", "resumed_at"), [(1, 0, 2), (3, 0, 12), (3, 60, 10)])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(
    tiny, tmp_path, monkeypatch, method, epoch, seconds, resumed_at
):
    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN", seconds)
    engine, options = Engine(tiny, CPU), {"method": method, "epochs": 3}
    saved = Checkpoints(Folder(tmp_path), "run", SILENT)
    with pytest.raises(KeyboardInterrupt):
        train(engine, None, Killer(f"Epoch {epoch}/3", 3), saved, **options)
    resumed, unbroken = train(engine, checkpoints=saved, **options), train(engine, **options)
    assert (resumed[1].resumed_at, resumed[1].epochs) == (resumed_at, unbroken[1].epochs)
    assert same_weights(resumed, unbroken)


def test_an_unreachable_precision_is_explained_and_costs_no_training(engine, tmp_path):
    saved = Checkpoints(Folder(tmp_path), "run", SILENT)
    with pytest.raises(InputError, match=r"on 18 validation rows the most .* is 0\.947"):
        train(engine, checkpoints=saved, target_precision=0.99)
    _, training, scores = train(engine, checkpoints=saved, target_precision=0.9)
    assert (training.resumed_at, scores.test.abstention.precision) == (10, 1)


def test_a_checkpoint_that_cannot_be_read_or_written_does_not_stop_the_run(engine, tmp_path):
    (tmp_path / "latest.pt").write_bytes(b"cut off")
    for folder, words in (".", "starts afresh"), ("latest.pt", "Could not save"):
        listener = Listener()
        result = train(engine, checkpoints=Checkpoints(Folder(tmp_path), folder, listener))
        assert words in listener.said
        assert same_weights(result, train(engine))


def with_room_for(monkeypatch, texts):
    """Stands in for a GPU whose memory runs out in the middle of a step."""
    real = Classifier.forward

    def forward(self, trunk, frozen):
        logits = real(self, trunk, frozen)
        if self.training and len(logits) > texts:
            logits.sum().backward()
            raise torch.OutOfMemoryError
        return logits

    monkeypatch.setattr(Classifier, "forward", forward)
    monkeypatch.setattr(Classifier, "dropout", 0.0)  # its draws depend on the batch's shape


@pytest.mark.parametrize("method", ["readout", "lora", "full"])
def test_running_out_of_memory_splits_the_batch_and_keeps_its_effect(engine, monkeypatch, method):
    with_room_for(monkeypatch, 32)
    whole, listener = train(engine, method=method)[1], Listener()
    with_room_for(monkeypatch, 7)
    split = train(engine, reporter=listener, method=method)[1]
    assert "with the same batch size" in listener.said
    for ours, theirs in zip(split.epochs, whole.epochs, strict=True):
        assert ours.train_loss == pytest.approx(theirs.train_loss, abs=1e-4)  # the order of sums


def test_no_memory_for_one_text_fails_clearly(engine, monkeypatch):
    with_room_for(monkeypatch, 0)
    with pytest.raises(GptclfError, match="even one text"):
        train(engine)
