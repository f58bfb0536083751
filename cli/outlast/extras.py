"""A plain install has no engine, so that a client needs neither torch nor Ray."""

from importlib.util import find_spec

from outlast_api.errors import InputError

_TRAIN_EXTRA = ("torch", "ray", "pyarrow", "tokenizers", "prometheus_client", "psutil", "jinja2")


def require_train_extra() -> None:
    if missing := [name for name in _TRAIN_EXTRA if not find_spec(name)]:
        raise InputError(
            f"this command needs {', '.join(missing)}. Install Outlast again with its `train` "
            "extra: in a clone, pip install '.[train]'"
        )
