from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from outlast_core.data import megatron
from tests.corpus.jobs import megatron_files


def opened(content, reads=None):
    def read(start, end):
        assert 0 <= start < end <= len(content)
        if reads is not None:
            reads.append(end - start)
        return content[start:end]

    return megatron.Index("x.idx", len(content), read)


@pytest.mark.parametrize(("vocab", "code"), [(257, 8), (65_536, 8), (65_537, 4)])
def test_an_index_is_the_bytes_that_the_format_prescribes(vocab, code):
    _, expected = megatron_files([[[1, 2, 3]], [[4]], [[5, 6]]], code)
    assert megatron.index_bytes(np.array([3, 1, 2]), megatron.dtype_for(vocab)) == expected


sequences = st.one_of(st.integers(0, 5), st.integers(0, 300))


@given(st.lists(st.lists(sequences, max_size=3), max_size=60), st.data())
def test_document_starts_are_found_in_any_window(lengths, data):
    """Also with empty sequences, empty documents, and documents of several sequences."""
    lengths = [*lengths, [1]]
    content, index = megatron_files([[[0] * n for n in document] for document in lengths], 4)
    tokens = len(content) // 4
    starts = {sum(map(sum, lengths[:number])) for number in range(len(lengths))}
    first = data.draw(st.integers(0, tokens - 1))
    stop = data.draw(st.integers(first + 1, tokens))
    with patch.object(megatron, "_SEARCH_BLOCK", 4), patch.object(megatron, "_CHECK_BLOCK", 7):
        opened(index).check_entries()
        found = opened(index).document_starts(first, stop, tokens)
    assert set(found.tolist()) == {start for start in starts if first <= start < stop}
    assert opened(index).bin_size() == len(content)


@pytest.mark.parametrize(("skew", "most_reads"), [(1, 10), (10_000, 48)])
def test_a_large_index_is_searched_and_not_loaded(skew, most_reads):
    lengths = np.random.default_rng(0).integers(1, 2000, 1_000_000)
    lengths[:1000] *= skew
    starts, tokens = np.cumsum(lengths) - lengths, int(lengths.sum())
    reads = []
    index = opened(megatron.index_bytes(lengths, np.dtype("<u2")), reads)
    for first in starts[::49_999].tolist():
        reads.clear()
        found = index.document_starts(first, first + 4096, tokens)
        assert found.tolist() == starts[(starts >= first) & (starts < first + 4096)].tolist()
        assert len(reads) <= most_reads
        assert max(reads) <= 8192
