"""The all-gather and reduce-scatter of CPUs, against gloo's own."""

import torch
import torch.distributed as dist

from outlast_train.parallel.collectives import all_gather, reduce_scatter
from tests.train.ranks import on_ranks


def compare_with_gloo():
    groups = [dist.group.WORLD, dist.new_group([1, 2])][: 1 + (dist.get_rank() > 0)]
    torch.manual_seed(dist.get_rank())
    overlapped = []
    for group in groups:
        for rows, dtype in [(0, torch.float32), (5, torch.bfloat16), (40_000, torch.float32)]:
            # Whole numbers, whose sum is the same in any order.
            terms = torch.randint(-20, 20, (group.size() * rows, 3)).to(dtype)
            expected_sum, expected_whole = torch.empty_like(terms[:rows]), torch.empty_like(terms)
            dist.reduce_scatter_single(expected_sum, terms, group=group)
            dist.all_gather_single(expected_whole, expected_sum, group=group)
            for meanwhile in None, lambda: overlapped.append(True):
                whole = torch.zeros_like(terms)
                # As FSDP has it: a rank's own part lies in the result already.
                own = whole[group.rank() * rows :][:rows]
                reduce_scatter(own, terms, group, meanwhile)
                assert own.equal(expected_sum)
                all_gather(whole, own, group, meanwhile)
                assert whole.equal(expected_whole)
    return len(overlapped)


def test_they_give_what_gloo_gives_in_the_world_and_in_a_part_of_it():
    assert on_ranks(3, compare_with_gloo) == [6, 12, 12]
