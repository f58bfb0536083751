"""The product as a user gets it: installed away from the checkout, or through `make demo`."""

import re
import subprocess
import sys
import venv
from pathlib import Path
from urllib.parse import quote

import pytest

from tests.jobs import small_job, write_job

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

ROOT = Path(__file__).resolve().parents[1]


def test_installed_from_a_wheel_and_from_git_it_trains(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "venv", with_pip=True)
    pip, outlast = tmp_path / "venv/bin/pip", tmp_path / "venv/bin/outlast"
    job = write_job(tmp_path, small_job("unused", steps=20))

    subprocess.run([pip, "install", "-q", wheel], check=True)
    subprocess.run([outlast, "plan", job], check=True)
    refused = subprocess.run([outlast, "run", job], capture_output=True, text=True)
    assert refused.returncode == 2
    assert "`train` extra" in refused.stderr
    old, page = ROOT / "tests/core/output/v0.1.0", tmp_path / "report.html"
    refused = subprocess.run([outlast, "report", old], capture_output=True, text=True)
    assert "`report` extra" in refused.stderr
    subprocess.run([pip, "install", "-q", f"{wheel}[report]"], check=True)
    subprocess.run([outlast, "report", old, "--to", page], check=True)
    assert "Gradient norm" in page.read_text()

    subprocess.run([ROOT / "scripts/install-torch.sh", tmp_path / "venv"], check=True)
    sources = {
        "wheel": f"{wheel}[train]",
        "git": f"outlast[train] @ git+file://localhost{quote(str(ROOT))}",
    }
    for name, source in sources.items():
        subprocess.run([pip, "uninstall", "-q", "-y", "outlast"], check=True)
        subprocess.run([pip, "install", "-q", source], check=True)
        subprocess.run([outlast, "run", job, f"--set=spec.output={name}"], cwd=tmp_path, check=True)
        assert (tmp_path / name / "model" / "config.json").exists()


def test_the_demo_loses_a_node_and_learns():
    said = subprocess.check_output(["make", "demo"], cwd=ROOT, text=True)
    assert "lost node-3" in said
    rows = re.findall(r"^ *\d+-\d+ +([\d>]+) +([\d.]+)$", said, re.MULTILINE)
    assert (rows[0][0], rows[-1][0]) == ("3", "2")
    assert float(rows[-1][1]) < float(rows[0][1]) - 1
    assert len(said.partition("The model goes on from")[2]) > 100
    assert said.splitlines().count("Wrote runs/demo.html") == 1
    page = (ROOT / "runs" / "demo.html").read_text()
    assert "demo: Finished" in page
    assert "lost node-3" in page
