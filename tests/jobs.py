"""Small jobs on real text, and the project's one oracle: the unbroken one-process run."""

import json
import sysconfig
from pathlib import Path

import pytest

TEXT = Path(sysconfig.get_path("stdlib")) / "json"


def small_job(output, steps=300, **sections):
    """A batch of 7, which neither 2 nor 3 divides, always at the peak learning rate."""
    spec = {
        "model": {
            "shape": {"layers": 3, "hiddenSize": 32, "heads": 4, "kvHeads": 2, "ffnSize": 64},
            "tokenizer": "bytes",
            # Suits this width, so that rounding is not amplified over hundreds of steps.
            "initStd": 0.05,
        },
        "data": {
            "sequenceLength": 32,
            "sources": [{"uri": f"{TEXT}/*coder.py"}],
            "validation": [{"uri": f"{TEXT}/scanner.py"}],
        },
        "training": {
            "steps": steps,
            "globalBatchSize": 7,
            "learningRate": 2e-4,
            "schedule": {"type": "constant", "warmupSteps": 0},
            "precision": "fp32",
            "validationEvery": 50,
        },
        "output": str(output),
    }
    return {
        "apiVersion": "training.outlast.dev/v1alpha1",
        "kind": "PretrainJob",
        "metadata": {"name": "test"},
        "spec": spec | sections,
    }


def write_job(folder, job):
    path = Path(folder) / "job.yaml"
    path.write_text(json.dumps(job))
    return path


def assert_same_result(history, unbroken):
    """Every step, not only the twenty after a resume."""
    assert [step["step"] for step in history] == [step["step"] for step in unbroken]
    for step, expected in zip(history, unbroken, strict=True):
        for key in "sampleDigest", "learningRate", "stepTokens", "totalTokens":
            assert step[key] == expected[key], (key, step)
        assert step.keys() == expected.keys()
        for key in {"loss", "gradNorm", "validationLoss", "validationBitsPerByte"} & step.keys():
            assert step[key] == pytest.approx(expected[key], rel=1e-4), (key, step)


def stored_files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
