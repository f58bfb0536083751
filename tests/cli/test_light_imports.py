import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("outlast.main", {"torch", "ray", "s3fs", "pyarrow", "kubernetes", "matplotlib"}),
        ("outlast_observability.report.page", {"torch", "ray", "pyarrow", "prometheus_client"}),
        ("outlast.client", {"torch", "ray", "s3fs", "pyarrow", "kopf"}),
        ("outlast_runtime.local_cluster", {"torch", "ray"}),
        ("outlast_runtime.supervisor", {"torch", "ray"}),
        ("outlast_runtime.agent", {"torch", "ray"}),
        ("outlast_runtime.worker_group", {"torch"}),
        ("outlast_train.__main__", {"ray", "s3fs"}),
    ],
)
def test_a_process_loads_only_what_it_needs(module, heavy):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not (heavy | {"fasttext", "outlast_corpus.stages"}) & set(loaded)
