"""Finding what a URI of weights names."""

import huggingface_hub.constants
import pytest

from outlast_api.errors import InputError
from outlast_core.weights.pinning import pin_weights


def test_offline_the_missing_weights_are_the_caches(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--org--model/snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"weights of .* are not in the cache, and HF_HUB_OFFLINE"):
        pin_weights(f"hf://org/model@{snapshot.name}")
