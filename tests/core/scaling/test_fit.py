"""`outlast scaling fit`, on published runs and on made-up ones whose laws are known."""

import csv
import gzip
import math
import random
from pathlib import Path

import pytest

from outlast_core.scaling.regression import fit_law, t_95

HEADER = "flops,flopsPerToken,tokens,loss"
BUDGETS = [1e17, 1e18, 1e19, 1e20, 1e21]


def best_scale(flops):
    return 0.01 * flops**0.6


def least_loss(flops):
    return 1.5 + 900 * flops**-0.15


def isoflop(budgets=BUDGETS, factors=(0.2, 0.45, 0.9, 2, 4.5)):
    rows = [
        f"{flops},{scale},{flops / scale},{least_loss(flops) + 0.05 * math.log(factor) ** 2}"
        for flops in budgets
        for factor in factors
        for scale in [factor * best_scale(flops)]
    ]
    return "\n".join([HEADER, *rows])


def batch_and_rate(places=(-1, 0, 1)):
    rows = [
        f"{flops},1e9,{2 + 0.1 * (i * i + j * j)},{flops**0.3 * 2**i},{flops**-0.1 * 2**j}"
        for flops in BUDGETS
        for i in places
        for j in (-1, 0, 1)
    ]
    return "\n".join(["flops,flopsPerToken,loss,batchTokens,learningRate", *rows])


@pytest.fixture
def fit(outlast):
    def run(text, *options, name="runs.csv"):
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return outlast("scaling", "fit", name, *options)

    return run


def test_it_finds_the_published_exponents(outlast, shared):
    folder = shared / "data/scaling"
    reported = list(csv.DictReader((folder / "porian_reported_fits.csv").read_text().splitlines()))
    assert len(reported) == 10
    for row in reported:
        where = [f"--where={key}={row[key]}" for key in ("dataset", "experiment")]
        found = outlast("scaling", "fit", folder / "porian_isoflop.csv", *where, "--json").json
        tolerance = 0.02 if row["experiment"] == "tuned" else 0.05
        assert found["a"] == pytest.approx(float(row["a"]), abs=tolerance), row
        assert found["a"] + found["b"] == pytest.approx(1, abs=0.01)


def test_it_refuses_several_studies_at_once(outlast, shared):
    answer = outlast("scaling", "fit", shared / "data/scaling/porian_isoflop.csv")
    assert answer.status == 2
    assert "--where dataset=VALUE (openwebtext2, refinedweb) and --where experiment" in answer.err


def test_known_laws_come_back_and_suggest_uses_them(fit, outlast):
    Path("sizes.json").write_text((answer := fit(isoflop(), "--json")).out)
    assert (answer.json["a"], answer.json["b"]) == pytest.approx((0.6, 0.4))
    assert answer.json["loss"]["floor"] == pytest.approx(1.5, abs=0.01)
    assert answer.json["batchTokens"] is None
    Path("settings.json").write_text((answer := fit(batch_and_rate(), "--json")).out)
    assert answer.json["a"] is None
    fits = "--fit", "sizes.json", "--fit", "settings.json"
    found = outlast("scaling", "suggest", "--flops", "1e22", *fits, "--json").json
    expected = best_scale(1e22), 1e22**0.3, 1e22**-0.1, least_loss(1e22)
    keys = "flopsPerToken", "batchTokens", "learningRate", "loss"
    assert [found[key] for key in keys] == pytest.approx(expected, rel=1e-3)
    training = found["job"]["spec"]["training"]
    assert training["learningRate"] == pytest.approx(1e22**-0.1, rel=1e-2)
    assert training["globalBatchSize"] == pytest.approx(1e22**0.3 / 4096, abs=1)
    assert found["warnings"] == []
    assert "your laws" in outlast("scaling", "suggest", "--flops", "1e23", *fits).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (isoflop(BUDGETS[:2]), "budgets with a minimum: 2, too few"),
        (isoflop(factors=(0.5, 2)), "a minimum needs 3 values of the size, not 2"),
        (isoflop(factors=(1,)), "5 runs at 5 budgets"),
        (isoflop(factors=(2, 4, 8)), "at an edge, the smallest size"),
        (isoflop(factors=(0.1, 0.2, 0.4)), "add larger ones"),
        (HEADER, "runs.csv has no rows"),
        ("a,b\n1,2", "needs a header that names columns such as flops"),
        ("flops,tokens,loss\n1,2,3", "line 2: there is no column params or flopsPerToken"),
        (f"{HEADER}\n1e17,1e8,1e9,-3", "line 2: loss should be a positive number"),
        (f"{HEADER}\n1e17,1e8,1e9,3,5", "line 2: it has 5 cells"),
    ],
    ids=lambda value: value[:30],
)
def test_it_invents_no_fit(fit, text, message):
    answer = fit(text, "--json")
    assert (answer.status, answer.out) == (2, "")
    assert message in answer.err


def test_what_is_left_out_is_named(fit):
    edge = isoflop([1e22], (2, 4, 8)).removeprefix(HEADER)
    answer = fit(f"{isoflop()}{edge}\n1e17,5,5,NaN")
    assert "C^0.6000" in answer.out
    assert "1e+22 FLOPs: left out of the allocation, since its minimum is at an edge" in answer.out
    assert "line 30: left out, since it has no finite loss" in answer.out
    found = fit(batch_and_rate(places=(0, 1, 2)), "--json").json
    assert found["batchTokens"] is None
    assert found["learningRate"]["exponent"] == pytest.approx(-0.1)


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same(fit):
    saved = "\ufeffRuns\n" + isoflop().upper().replace(",", ";").replace("\n", "\r\n\r\n")
    assert fit(gzip.compress(saved.encode()), name="runs.csv.gz") == fit(isoflop())


def test_it_draws(fit):
    assert fit(isoflop(), "--plot", "new/fit.svg").status == 0
    assert "Exponent 0.600" in Path("new/fit.svg").read_text()
    assert "should end in .png" in fit(isoflop(), "--plot", "runs.csv").err


def test_students_t():
    assert [t_95(n) for n in (1, 2, 10, 100)] == pytest.approx([12.706, 4.303, 2.228, 1.984], 1e-3)


def test_intervals_hold_the_truth_nineteen_times_in_twenty():
    noise, exponents, values = random.Random(0), 0, 0
    for _ in range(400):
        law = fit_law([(c, c**0.5 * noise.lognormvariate(0, 0.1)) for c in BUDGETS[:4]])
        exponents += law.exponent_interval[0] < 0.5 < law.exponent_interval[1]
        values += law.interval_at(1e22)[0] < 1e11 < law.interval_at(1e22)[1]
    assert (exponents / 400, values / 400) == pytest.approx((0.95, 0.95), abs=0.03)
