import os
import uuid

import pytest
import s3fs

from tests.cluster.kubectl import HUB, Namespace, install_chart, run


@pytest.fixture(scope="session")
def chart():
    if "CLUSTER_STATE" not in os.environ:
        pytest.skip("needs the test cluster: make test-cluster")
    Namespace("outlast").create()
    install_chart("localhost/dev")
    run("kubectl", "api-resources")  # or its cache may not know the category `outlast`


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.failed and call.when == "call" and "namespace" in item.funcargs:
        report.sections.append(("cluster", item.funcargs["namespace"].describe()))
    return report


@pytest.fixture
def namespace(chart):
    namespace = Namespace(f"test-{uuid.uuid4().hex[:8]}").create()
    yield namespace
    namespace.kubectl("delete", "outlast", "--all")
    # Pods left to save would take the cores from the next test.
    namespace.kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
    namespace.kubectl("delete", "namespace", namespace.name, "--wait=false")


@pytest.fixture
def nodes_restored(namespace):
    """For a test that cordons or taints nodes. The test cluster's own have no taints."""
    yield
    for node in "node1", "node2", "node3":
        namespace.kubectl(
            "patch", "node", node, "-p", '{"spec":{"taints":[],"unschedulable":null}}'
        )


@pytest.fixture(scope="session")
def s3_host(chart):
    """The cluster's hub, which the pods reach and no killed node takes with it."""
    return HUB


@pytest.fixture
def bucket(s3, namespace, shared):
    """A bucket that holds the pretraining data, with its credentials in the Secret `s3`."""
    s3fs.S3FileSystem().put(f"{shared}/data/pretrain/", f"{s3}/data/", recursive=True)
    names = "AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    literals = [f"--from-literal={name}={os.environ[name]}" for name in names]
    namespace.kubectl("create", "secret", "generic", "s3", *literals)
    return s3
