import pytest

from outlast_corpus.dedup import shuffle
from outlast_corpus.stages import splitting


@pytest.fixture
def small_pieces(monkeypatch):
    """Cuts a small input as a large one is cut."""
    monkeypatch.setattr(splitting, "LEAST_PIECE_BYTES", 20_000)
    monkeypatch.setattr(shuffle, "LEAST_GROUP_ROWS", 700)
