import pytest

from tests.jobs import small_job, write_job
from tests.runtime.local_run import history, outlast


@pytest.fixture(scope="session")
def finished_output(tmp_path_factory):
    """The small job, run unbroken in one process."""
    folder = tmp_path_factory.mktemp("unbroken")
    done = outlast("run", write_job(folder, small_job(folder / "output")))
    assert done.returncode == 0, done.stderr
    return folder / "output"


@pytest.fixture(scope="session")
def unbroken(finished_output):
    return history(finished_output)
