"""The `transformers` Trainer's side: its Llama with SDPA, under DDP on several workers."""

from typing import Any

import torch
from throughput_trial import Trial
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from outlast_core.weights.config import config_of


class Timer(TrainerCallback):
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._trial.step_done()


def trainer(trial: Trial) -> None:
    if trial.workers > 1:
        trial.join()
    training, optimizer = trial.job.training, trial.job.training.optimizer
    shape = config_of(trial.job.model, trial.job.data.sequence_length)
    config = LlamaConfig.from_dict(shape | {"use_cache": False, "attn_implementation": "sdpa"})
    with torch.device("cpu" if trial.gpu is None else trial.gpu):
        model = LlamaForCausalLM(config)
    trial.check_shape("the Trainer", model)
    rows_at_once = trial.micro_batch_size * trial.workers
    arguments = TrainingArguments(
        output_dir=str(trial.folder),
        use_cpu=trial.gpu is None,
        ddp_backend="gloo" if trial.workers > 1 else None,
        ddp_find_unused_parameters=False,
        torch_compile="compiled" in trial.switches,
        bf16=training.precision == "bf16",
        optim="adamw_torch_fused",
        max_steps=training.steps,
        per_device_train_batch_size=trial.micro_batch_size,
        gradient_accumulation_steps=training.global_batch_size // rows_at_once,
        learning_rate=training.learning_rate,
        lr_scheduler_type="constant",
        adam_beta2=optimizer.beta2,
        weight_decay=optimizer.weight_decay,
        max_grad_norm=optimizer.gradient_clip,
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.from_numpy(trial.rows[:, :-1])]
    loop = Trainer(model, arguments, train_dataset=rows, callbacks=[Timer(trial)])
    loop.remove_callback(PrinterCallback)
    loop.train()
    if trial.workers > 1 and not hasattr(loop.model_wrapped, "no_sync"):
        raise RuntimeError("the Trainer's workers did not share their gradients")
