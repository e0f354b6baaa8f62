import random
import socket
import statistics

import pytest

from gptclf import s3
from gptclf.errors import UnreachableError


@pytest.mark.parametrize(("patient", "least", "most"), [(True, 25, 40), (False, 0, 0)])
def test_every_outage_is_waited_out_for_as_long_as_the_docs_say(monkeypatch, patient, least, most):
    pauses, waits = [], []
    monkeypatch.setattr("botocore.endpoint.time", type("Clock", (), {"sleep": pauses.append}))
    monkeypatch.setattr(random, "random", random.Random(0).random)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        client = s3.client.__wrapped__(patient=patient)
        for _ in range(20):
            with pytest.raises(UnreachableError), s3.reaching("s3://bucket/key"):
                client.get_object(Bucket="bucket", Key="key")
            waits.append(sum(pauses))
            pauses.clear()
    assert least <= statistics.mean(waits) <= most
    assert min(waits) >= least / 5
