import os


def python_path(first):
    """Keeps the rest, which may say which checkout is under test."""
    return os.pathsep.join(filter(None, [str(first), os.environ.get("PYTHONPATH")]))
