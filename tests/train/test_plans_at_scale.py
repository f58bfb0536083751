import math
import random
from itertools import combinations

import pytest

from benchmarks.scale_state import even_layout, plan_saves, state_of, tensors_by_stage
from outlast_api.model_spec import ModelSpec
from outlast_core.output.manifest import MANIFEST_NAME
from outlast_train.parallel.pieces import Place, piece_of
from outlast_train.state.checkpoint import Checkpoint
from outlast_train.state.file_format import parameter_of
from outlast_train.state.load import plan_requests
from outlast_train.state.plans import plan_load

MODEL = ModelSpec(preset="deepseek-llm-67b").architecture()
SAVED, LOADED = even_layout(MODEL, 8, 8, 8), even_layout(MODEL, 7, 8, 9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    plan_saves(MODEL, SAVED, folder)
    yield folder
    # They hold no data, but would look like 800 GB to whatever copies them.
    for path in folder.iterdir():
        path.unlink()


def apart(one, other):
    return any(a.stop <= b.start or b.stop <= a.start for a, b in zip(one, other, strict=True))


def check_covered_once(want, overlaps, info, layout):
    boxes = [overlap.in_wanted for overlap in overlaps]
    assert sum(math.prod(s.stop - s.start for s in box) for box in boxes) == want.tensor.numel()
    assert all(apart(*pair) for pair in combinations(boxes, 2))
    for overlap in overlaps:
        saved = piece_of(info, layout, Place.of(overlap.rank, layout))
        assert saved.sizes == overlap.saved_shape
        for dim, (source, target) in enumerate(
            zip(overlap.in_saved, overlap.in_wanted, strict=True)
        ):
            assert 0 <= source.start < source.stop <= saved.sizes[dim]
            assert 0 <= target.start < target.stop <= want.tensor.shape[dim]
            assert saved.offsets[dim] + source.start == want.offsets[dim] + target.start
            assert saved.offsets[dim] + source.stop == want.offsets[dim] + target.stop


def test_the_manifest_of_the_67b_is_small_and_its_files_hold_the_state_once(folder):
    checkpoint = Checkpoint(str(folder))
    files = checkpoint.manifest.files
    assert len(files) == 512
    assert (folder / MANIFEST_NAME).stat().st_size < 200_000
    stored = sum(file.size - checkpoint.header(rank).size for rank, file in enumerate(files))
    assert stored == 3 * 4 * MODEL.parameters


def test_504_ranks_are_given_every_element_once_from_a_save_by_512(folder):
    checkpoint, by_stage = Checkpoint(str(folder)), tensors_by_stage(MODEL, LOADED)
    assert LOADED.world_size == 504
    for rank in range(LOADED.world_size):
        place = Place.of(rank, LOADED)
        wanted = state_of(by_stage[place.stage], LOADED, place)
        plan, checked = plan_load(checkpoint, wanted), {}
        assert plan.keys() == wanted.keys()
        for key, want in wanted.items():
            info = checkpoint.manifest.tensors[parameter_of(key)]
            if info not in checked:
                check_covered_once(want, plan[key], info, SAVED)
            assert plan[key] == checked.setdefault(info, plan[key])


@pytest.mark.parametrize("rank", [0, 250, 503])
def test_a_rank_asks_a_few_files_for_little_more_than_it_needs(folder, rank):
    place = Place.of(rank, LOADED)
    wanted = state_of(tensors_by_stage(MODEL, LOADED)[place.stage], LOADED, place)
    read = [s for request in plan_requests(Checkpoint(str(folder)), wanted) for s in request]
    assert len({stored.rank for stored in read}) <= 8
    needed = sum(want.tensor.nbytes for want in wanted.values())
    assert needed <= sum(stored.end - stored.start for stored in read) < 2 * needed


def test_any_layout_is_given_its_elements_from_any_other(tmp_path):
    chance = random.Random(0)
    model = ModelSpec(preset="tiny").architecture()
    model = model.model_copy(update={"layers": 3, "ffn_size": 13, "vocab_size": 5})
    for _ in range(15):
        saved, loaded = (
            even_layout(model, chance.randint(1, 7), chance.randint(1, 3), chance.randint(1, 3))
            for _ in range(2)
        )
        manifest, _ = plan_saves(model, saved, tmp_path)
        place = Place.of(chance.randrange(loaded.world_size), loaded)
        wanted = state_of(tensors_by_stage(model, loaded)[place.stage], loaded, place)
        plan = plan_load(Checkpoint(str(tmp_path)), wanted)
        for key, want in wanted.items():
            info = manifest.tensors[parameter_of(key)]
            check_covered_once(want, plan.get(key, []), info, saved)
