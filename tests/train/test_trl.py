"""SFT and DPO against TRL's trainers, on the same batches."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from outlast_core.weights.pinning import pin_weights
from tests.train.jobs import make_layout
from tests.train.tuning import Chats, make_tuning_job, tune

STEPS = 10


class TokenisedDPOTrainer(DPOTrainer):
    def _prepare_dataset(self, dataset, *_):
        return dataset


def as_record(sample):
    if len(sample) == 1:
        (chat,) = sample
        return {"input_ids": chat.tokens, "labels": np.where(chat.is_target, chat.tokens, -100)}
    chosen, rejected = sample
    return {
        "prompt_ids": chosen.tokens[~chosen.is_target],
        "chosen_ids": chosen.tokens[chosen.is_target],
        "rejected_ids": rejected.tokens[rejected.is_target],
    }


def trl_logs(folder, weights, job, samples):
    """Its log of each step, and of the validation after the last."""
    training, optimizer = job.training, job.training.optimizer
    ids = [id for batch in range(1, STEPS + 1) for id in samples.training_ids(batch)]
    held_out = samples.validation.read(samples.validation_ids())
    settings = {
        "output_dir": str(folder),
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "max_steps": STEPS,
        "train_sampling_strategy": "sequential",
        "per_device_train_batch_size": training.global_batch_size,
        "per_device_eval_batch_size": len(held_out),
        "learning_rate": training.learning_rate,
        "lr_scheduler_type": "constant",
        "adam_beta2": optimizer.beta2,
        "weight_decay": optimizer.weight_decay,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    words = Tokenizer(models.WordLevel({"end": 0}, "end"))
    parts = {
        "model": AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32),
        "processing_class": PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end"),
        "train_dataset": Dataset.from_list(list(map(as_record, samples.training.read(ids)))),
        "eval_dataset": Dataset.from_list(list(map(as_record, held_out))),
    }
    # transformers gives the padding token's embedding no gradient, also where it is a real token.
    parts["model"].get_input_embeddings().padding_idx = None
    if job.objective == "sft":
        trainer = SFTTrainer(args=SFTConfig(**settings), **parts)
    else:
        trainer = TokenisedDPOTrainer(args=DPOConfig(beta=training.beta, **settings), **parts)
    trainer.train()
    return trainer.state.log_history[:STEPS], trainer.evaluate()


def assert_matches_trl(folder, weights, objective, layout, **settings):
    pinned = pin_weights(str(weights))
    job = make_tuning_job(objective, pinned.model, steps=STEPS, **settings)
    job = job.model_copy(update={"weights": pinned.source})
    samples = Chats(job)
    results = tune(folder / "ours", job, layout, samples=samples).results
    logs, validation = trl_logs(folder / "theirs", weights, job, samples)
    errors = [results[-1].validation_loss / validation["eval_loss"] - 1]
    for result, log in zip(results, logs, strict=True):
        errors += [result.loss / log["loss"] - 1, result.grad_norm / log["grad_norm"] - 1]
    print(f"worst relative error against TRL: {np.abs(errors).max():.1e}")
    assert np.abs(errors).max() < 1e-4
    if objective == "dpo":
        ours = [(result.reward_margin, result.reward_accuracy) for result in results[1:]]
        ours.append((results[-1].validation_reward_margin, results[-1].validation_reward_accuracy))
        theirs = [(log["rewards/margins"], log["rewards/accuracies"]) for log in logs[1:]]
        theirs.append((validation["eval_rewards/margins"], validation["eval_rewards/accuracies"]))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_a_small_llama_matches_trl(tmp_path, objective):
    config = LlamaConfig(
        vocab_size=101,
        hidden_size=32,
        intermediate_size=55,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "start")
    assert_matches_trl(tmp_path, tmp_path / "start", objective, make_layout(dp=2), beta=0.3)


@pytest.mark.long
@pytest.mark.parametrize("objective", ["sft", "dpo"])
def test_smollm2_matches_trl(tmp_path, objective):
    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model.save_pretrained(tmp_path / "start")
    settings = {"global_batch_size": 3, "learning_rate": 5e-6 if objective == "sft" else 5e-7}
    layout = make_layout(stages=(model.config.num_hidden_layers,))
    assert_matches_trl(tmp_path, tmp_path / "start", objective, layout, **settings)
