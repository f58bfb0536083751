"""The 7B and the 67B get a good layout on every node count."""

import pytest

from benchmarks.planning import LEAST_THROUGHPUT, sweep

long = pytest.mark.long
# Of eight layers of the 7B on a single H100, with no collective: see docs/benchmarks.md.
MEASURED_MFU = 0.609


@pytest.mark.parametrize(
    ("size", "objective", "sample_tokens", "batch_size"),
    [
        ("7b", "pretrain", None, 2304),
        ("7b", "sft", 600, 128),
        ("7b", "dpo", None, 512),
        ("67b", "pretrain", None, 4608),
        pytest.param("7b", "dpo", 600, 512, marks=long),
        pytest.param("67b", "sft", None, 128, marks=long),
        pytest.param("67b", "sft", 600, 128, marks=long),
        pytest.param("67b", "dpo", None, 512, marks=long),
        pytest.param("67b", "dpo", 600, 512, marks=long),
    ],
)
def test_every_node_count_gets_a_good_layout(size, objective, sample_tokens, batch_size):
    for nodes, plan, throughput, _ in sweep(size, objective, sample_tokens):
        layout = plan.layout
        assert plan.memory_bytes < 72 * 2**30
        assert nodes - 1 <= plan.nodes <= nodes
        assert throughput >= LEAST_THROUGHPUT[objective]
        assert sum(len(layout.rows_of(r, batch_size)) for r in range(layout.dp)) == batch_size
        assert plan.work.global_batch_size == batch_size
        if objective == "pretrain":
            assert layout.pp <= 20
            # Others publish 42% and more for models of this size on H100s.
            assert 0.42 < plan.mfu < MEASURED_MFU


@pytest.fixture(scope="module")
def longest_conversations():
    return sweep("7b", "sft")


def test_sft_on_conversations_of_full_length_fits_and_idles_no_node(longest_conversations):
    for nodes, plan, throughput, _ in longest_conversations:
        assert plan.memory_bytes < 72 * 2**30
        assert nodes - 1 <= plan.nodes
        assert throughput >= LEAST_THROUGHPUT["sft"] or nodes == 15


@pytest.mark.xfail(strict=True, reason="128 equal conversations do not spread well over 120 GPUs")
def test_sft_on_conversations_of_full_length_keeps_its_speed_on_15_nodes(longest_conversations):
    assert longest_conversations[14].throughput >= LEAST_THROUGHPUT["sft"]
