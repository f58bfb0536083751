"""A user's own fits, in place of the paper's laws."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import ValidationError

from outlast_api.errors import InputError
from outlast_api.jobfile import read_small_file
from outlast_core.planning.scaling_laws import PAPER, Laws, PowerLaw
from outlast_core.scaling.fit import Fit

MAX_FIT_BYTES = 16 * 2**20
_FAR = 10
"""So many times outside the compute that a law was measured at."""
_SUBJECTS = {"tokens": "allocation", "batch_tokens": "batch size", "learning_rate": "learning rate"}


@dataclass(frozen=True)
class ChosenLaws:
    laws: Laws = PAPER
    loss: Fit | None = None
    """The fit that gave the allocation, and so knows the loss."""

    def warnings(self, flops: float) -> list[str]:
        """One for each range of compute that `flops` is far outside."""
        subjects: dict[tuple[str, tuple[float, float]], list[str]] = {}
        for field, subject in _SUBJECTS.items():
            law = getattr(self.laws, field)
            whose = "the paper's" if law is getattr(PAPER, field) else "your"
            subjects.setdefault((whose, law.fitted), []).append(subject)
        return [
            f"extrapolates far: {whose} laws for the {' and '.join(names)} were measured from "
            f"{low:.3g} to {high:.3g} FLOPs, and this is {times:,.0f} times "
            f"{'more' if flops > high else 'less'}"
            for (whose, (low, high)), names in subjects.items()
            if round(times := max(flops / high, low / flops)) > _FAR
        ]


def chosen_laws(paths: Sequence[Path]) -> ChosenLaws:
    """Each law comes from the last fit that has it, or else from the paper."""
    laws, loss = PAPER, None
    for path in paths:
        fit = _read(path)
        if fit.tokens:
            tokens, loss = fit.tokens.power, fit
            if not 0.1 < tokens.exponent < 0.9:
                raise InputError(
                    f"--fit {path}: b is {tokens.exponent:.3f}, so the model or the data would "
                    "hardly grow with compute; fit a wider sweep"
                )
            # Compute over tokens, since the fit's own size may count parameters.
            scale = PowerLaw(1 / tokens.coefficient, 1 - tokens.exponent, tokens.fitted)
            laws = replace(laws, model_scale=scale, tokens=tokens)
        if fit.batch_tokens:
            laws = replace(laws, batch_tokens=fit.batch_tokens.power)
        if fit.learning_rate:
            laws = replace(laws, learning_rate=fit.learning_rate.power)
    return ChosenLaws(laws, loss)


def _read(path: Path) -> Fit:
    content = read_small_file(path, "fit", MAX_FIT_BYTES)
    try:
        # `json` finds the encoding, which a shell's > may have made UTF-16.
        return Fit.model_validate(json.loads(content))
    except ValidationError as error:
        first = error.errors()[0]
        why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
    except (ValueError, RecursionError) as error:
        why = str(error)
    raise InputError(f"--fit {path}: is not what `outlast scaling fit --json` prints ({why})")
