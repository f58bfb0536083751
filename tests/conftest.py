import os
import shutil
import socket
import subprocess
import sys
import tempfile
import urllib.request
import uuid
from pathlib import Path

import pytest
from hypothesis import settings

from tests.waiting import wait_until

# Nothing under test may look for a cloud's metadata service.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# No folder can be made there, so a test finds tokens only beside its own output.
os.environ["OUTLAST_CACHE_HOME"] = os.devnull
# The reference libraries' downloads overflow on a timeout of more than 24 days.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(os.getenv("HF_HUB_ETAG_TIMEOUT", "10")), 86400))

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"
TOOLS = Path(sys.prefix) / "minio" / "bin"


def unavailable(reason):
    """Skips a test on a developer's machine; in CI a missing part is a failure."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        unavailable("needs the test data in ../shared")
    return SHARED


@pytest.fixture(scope="session")
def prometheus_tools():
    """The folder that holds `prometheus` and `promtool`."""
    folder = Path(sys.prefix) / "prometheus" / "bin"
    if not (folder / "promtool").exists():
        unavailable("needs Prometheus, which scripts/install-prometheus.sh installs")
    return folder


@pytest.fixture
def shm_path():
    """A folder for a GPU's snapshots: CUDA pins no file that lies on a disk."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def s3_host():
    return "127.0.0.1"


@pytest.fixture(scope="session")
def s3_server(s3_host, tmp_path_factory):
    """A real S3 server on loopback, which the AWS_* variables point to."""
    program = shutil.which("minio") or shutil.which("minio", path=TOOLS)
    if not program:
        unavailable("needs MinIO, which scripts/install-minio.sh installs with micromamba")
    folder = tmp_path_factory.mktemp("minio")
    with socket.create_server((s3_host, 0)) as probe:
        address = f"{s3_host}:{probe.getsockname()[1]}"
    server = subprocess.Popen(
        [program, "server", folder / "data", "-S", folder / "certs", "--address", address],
        env={
            "PATH": os.defpath,
            "HOME": str(folder),
            "MINIO_ROOT_USER": "testuser",
            "MINIO_ROOT_PASSWORD": "testpassword",
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
        },
        stdout=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: _answers(f"http://{address}/minio/health/cluster"), "MinIO")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
            patch.setenv("AWS_ACCESS_KEY_ID", "testuser")
            patch.setenv("AWS_SECRET_ACCESS_KEY", "testpassword")
            yield f"http://{address}"
    finally:
        server.kill()
        server.wait()


@pytest.fixture
def s3(s3_server):
    """The URI of a new, empty bucket."""
    import s3fs

    # A client made before the server started would not know its address.
    s3fs.S3FileSystem.clear_instance_cache()
    bucket = f"test-{uuid.uuid4().hex[:12]}"
    s3fs.S3FileSystem().mkdir(bucket)
    return f"s3://{bucket}"


@pytest.fixture
def aws_settings(monkeypatch):
    """Changes variables for the S3 clients of this process. None removes one."""
    import s3fs

    def change(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value or "")
            if value is None:
                monkeypatch.delenv(name)
        s3fs.S3FileSystem.clear_instance_cache()

    yield change
    s3fs.S3FileSystem.clear_instance_cache()


def _answers(url):
    try:
        with urllib.request.urlopen(url, timeout=2):
            return True
    except OSError:
        return False
