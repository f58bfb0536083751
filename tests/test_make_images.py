"""`make images`, with `echo` or `false` for a builder. tests/cluster builds the Dockerfile."""

import subprocess
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def make_images(*variables):
    command = "make", "-s", "images", "REGISTRY=", *variables
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_both_images_get_the_names_that_the_chart_expects():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    done = make_images("BUILDER=echo", "REGISTRY=example.com/a/", "BUILD_OPTIONS=--pull")
    assert done.stdout.splitlines() == [
        line
        for target in ("operator", "train")
        for line in (
            f"build --pull --target {target} -t example.com/a/outlast-{target}:{version} .",
            f"push example.com/a/outlast-{target}:{version}",
        )
    ]


def test_a_failed_build_is_the_end():
    done = make_images("BUILDER=sh -c 'echo $$0; false'", "REGISTRY=example.com")
    assert (done.returncode, done.stdout) == (2, "build\n")


def test_a_registry_is_required():
    done = make_images("BUILDER=echo")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Say where to push" in done.stderr
