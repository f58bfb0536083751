import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from outlast_observability.metrics import JOB_LABELS


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as got:
        return got.read().decode()


def by_name(text):
    """A job's metrics. The key of one with labels of its own is `name/value`."""
    samples = (each for family in text_string_to_metric_families(text) for each in family.samples)
    return {
        "/".join([s.name, *(v for k, v in s.labels.items() if k not in JOB_LABELS)]): s.value
        for s in samples
    }
