import os
from pathlib import Path

import pytest
from hypothesis import settings

# Nothing under test may look for a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def unavailable(reason):
    """Skips a test on a developer's machine; in CI a missing part is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable("needs the test data in ../shared")
    return SHARED
