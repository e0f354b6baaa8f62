"""Classification beside its peers. `python benchmarks/inference --help` says how to run it."""

import os

# Here, because each of these libraries reports to its maker from the moment that it is imported.
os.environ.update(
    OPENVINO_TELEMETRY_OPTOUT="1",
    NNCF_CI="1",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
