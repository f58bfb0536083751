"""`outlast generate`."""

import json
import math
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from outlast.extras import require_train_extra
from outlast_api.errors import InputError
from outlast_api.training_spec import Precision

if TYPE_CHECKING:
    from outlast_core.data.chat.examples import Prompt
    from outlast_train.inference.chat import Chat

_MODEL_HELP = "hf://ORG/NAME, a Hugging Face folder, or a job's output or checkpoint."
_PROMPTS_HELP = "Reply to each prompt of this file, in any format that a job takes, as JSON lines."


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)],
    prompt: Annotated[
        str | None, typer.Argument(metavar="PROMPT", help="The text to complete.")
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Reply to PROMPT, or else to each line of the input.")
    ] = False,
    prompts: Annotated[str | None, typer.Option(metavar="FILE", help=_PROMPTS_HELP)] = None,
    replies: Annotated[int, typer.Option(min=1, max=4096, help="For each of --prompts.")] = 1,
    system: Annotated[str | None, typer.Option(help="For prompts with no system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 512,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    top_p: Annotated[
        float, typer.Option(min=0, max=1, help="Draw from the likeliest tokens with this sum.")
    ] = 1.0,
    seed: Annotated[int, typer.Option(min=0, help="The same seed gives the same text.")] = 0,
    batch_size: Annotated[int, typer.Option(min=1, max=4096, help="Replies at once.")] = 16,
    precision: Annotated[
        Precision | None, typer.Option(help="Default: bf16 on a GPU, and fp32 on a CPU.")
    ] = None,
) -> None:
    """Complete a prompt, chat, or draw replies to each prompt of a file."""
    if not math.isfinite(temperature):
        raise InputError("--temperature should be finite")
    _check_mode(prompt, chat, prompts, replies, system)
    require_train_extra()
    from outlast_core.data.chat.encoder import open_chat
    from outlast_core.data.tokenizer import size_of
    from outlast_core.weights.pinning import pin_weights

    listed = _read_prompts(prompts, system) if prompts is not None else None
    pinned = pin_weights(model, "MODEL")
    from outlast_train.inference.chat import Chat
    from outlast_train.inference.generation import Generator, Sampling
    from outlast_train.inference.loading import load_on_best_device
    from outlast_train.inference.sample import continuation, tokenizer_of

    tokenizer, sampling = tokenizer_of(pinned), Sampling(max_new_tokens, temperature, top_p, seed)

    def stopping_at(ids: Iterable[int]) -> Generator:
        decoder = load_on_best_device(pinned, precision)
        return Generator(decoder, tuple(ids), size_of(tokenizer), sampling, batch_size)

    if prompt is not None and not chat:
        print(continuation(stopping_at(pinned.stop_ids), tokenizer, prompt))
        return
    with open_chat(pinned.tokenizer, pinned.stop_ids) as encoder:
        speaker = Chat(encoder, stopping_at(encoder.stop_ids))
        if listed is None:
            _converse(speaker, sys.stdin if prompt is None else [prompt], system)
        else:
            _answer_all(speaker, listed, replies)


def _check_mode(
    prompt: str | None, chat: bool, prompts: str | None, replies: int, system: str | None
) -> None:
    if prompts is None and prompt is None and not chat:
        raise InputError("give a PROMPT, --chat or --prompts FILE")
    if prompts is not None and prompt is not None:
        raise InputError("give either a PROMPT or --prompts FILE")
    if prompts is None and replies > 1:
        raise InputError("--replies needs --prompts FILE")
    if system is not None and prompts is None and not chat:
        raise InputError("--system needs --chat or --prompts FILE")
    for text in prompt, system:
        _check_text(text or "")


def _check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"{text!a:.80} is not UTF-8") from None


def _read_prompts(uri: str, system: str | None) -> list[Prompt]:
    from outlast_core.data.chat.examples import read_prompts
    from outlast_core.data.chat.messages import message
    from outlast_core.data.files import first_reading

    with first_reading("--prompts"):
        if not (prompts := list(read_prompts(uri))):
            raise InputError(f"{uri} holds no prompt")
    for prompt in prompts:
        if system is not None and prompt.messages[0]["role"] != "system":
            prompt.messages.insert(0, message("system", system))
    return prompts


def _answer_all(speaker: Chat, prompts: list[Prompt], count: int) -> None:
    cut = 0
    for prompt, replies in zip(prompts, speaker.replies(prompts, count), strict=True):
        tools = {"tools": prompt.tools} if prompt.tools else {}
        record = {"prompt": prompt.messages, **tools, "replies": replies}
        print(json.dumps(record, ensure_ascii=False), flush=True)
        cut += sum(not reply["stopped"] for reply in replies)
    if cut:
        total = len(prompts) * count
        print(f"{cut:,} of {total:,} replies were cut at a limit on length", file=sys.stderr)


def _converse(speaker: Chat, turns: Iterable[str], system: str | None) -> None:
    from outlast_core.data.chat.examples import Prompt
    from outlast_core.data.chat.messages import message

    if sys.stdin.isatty() and turns is sys.stdin:
        print("Type a message and press Enter. Ctrl-D ends the chat.", file=sys.stderr)
    messages = [] if system is None else [message("system", system)]
    for turn in filter(str.strip, turns):
        _check_text(turn)
        messages.append(message("user", turn.rstrip("\r\n")))
        [[reply]] = speaker.replies([Prompt(messages, [])], 1)
        if not (reply["stopped"] or reply["content"]):
            raise InputError("the conversation fills the model's context")
        print(reply["content"], flush=True)
        if not reply["stopped"]:
            print("(cut at --max-new-tokens, or at the model's context)", file=sys.stderr)
        messages.append(message("assistant", reply["content"]))
