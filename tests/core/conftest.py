import pytest


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path):
    """An empty folder, on disk and on a real S3 server."""
    return (
        str(tmp_path / "out")
        if request.param == "local"
        else f"{request.getfixturevalue('s3')}/out"
    )
