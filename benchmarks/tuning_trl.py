"""TRL's side of benchmarks/tuning.py."""

from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from tuning_trial import Trial

from outlast_core.data.samples import Sample

_TUNED = {"activation_checkpointing": False, "precompute_ref_log_probs": True}
_SINGLE = _TUNED | {"per_device_train_batch_size": 1}
ARMS: dict[str, dict[str, Any]] = {
    "defaults": {},
    "whole": _TUNED,
    "single": _SINGLE,
    "grouped-2": _TUNED | {"per_device_train_batch_size": 2, "grouped": True},
    "grouped-4": _TUNED | {"per_device_train_batch_size": 4, "grouped": True},
    "padding-free": _TUNED
    | {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
    "packed": _SINGLE | {"packing": True},
    "compiled": _SINGLE | {"torch_compile": True},
    "bf16-weights": _SINGLE | {"model_init_kwargs": {"dtype": "bfloat16"}},
}
SFT_ARMS = ("padding-free", "packed")
"""DPOTrainer has neither."""


class _TokenisedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


def _record(sample: Sample) -> dict[str, Any]:
    length = {"length": max(len(each.tokens) for each in sample)}
    if len(sample) == 1:
        tokens, is_target = sample[0].tokens, sample[0].is_target
        return length | {"input_ids": tokens, "labels": np.where(is_target, tokens, -100)}
    chosen, rejected = sample
    prompt = min(each.is_target.argmax() for each in sample)
    replies = {"chosen_ids": chosen.tokens[prompt:], "rejected_ids": rejected.tokens[prompt:]}
    return length | replies | {"prompt_ids": chosen.tokens[:prompt]}


def _settings(trial: Trial, samples: list[Sample], arm: str) -> dict[str, Any]:
    """However an arm splits it, a step holds as many samples as one of Outlast's."""
    batch, length = trial.job.training.global_batch_size, trial.job.data.sequence_length
    settings = {"per_device_train_batch_size": batch, "max_length": length} | ARMS[arm]
    at_once: float = settings["per_device_train_batch_size"]
    if settings.get("packing"):
        at_once *= length / float(np.mean([len(sample[0].tokens) for sample in samples]))
    if settings.pop("grouped", False):
        settings |= {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False}
    if trial.job.objective == "sft":
        settings.pop("precompute_ref_log_probs", None)
    return settings | {"gradient_accumulation_steps": int(np.ceil(batch / at_once))}


def run_trl(trial: Trial, folder: Path, samples: list[Sample], arm: str) -> None:
    class Timer(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            trial.step_done()

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    is_sft = trial.job.objective == "sft"
    arguments = (SFTConfig if is_sft else DPOConfig)(
        output_dir=str(folder),
        use_cpu=True,
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **_settings(trial, samples, arm),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(trial.model)
    dataset = datasets.Dataset.from_list(list(map(_record, samples)))
    # From the hub's cache, so that no request is timed.
    weights = Path(transformers.utils.cached_file(trial.model, "config.json")).parent
    trial.start()
    trainer = (SFTTrainer if is_sft else _TokenisedDPOTrainer)(
        str(weights),
        args=arguments,
        train_dataset=dataset,
        processing_class=tokenizer,
        callbacks=[Timer()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
