"""Which tokenizer and chat template a job takes, and its copy of them in OUTPUT/tokenizer/."""

from typing import NamedTuple

from outlast_api.errors import InputError
from outlast_api.model_spec import ModelSpec
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.chat.settings import ChatSettings, read_settings
from outlast_core.data.tokenizer import JobTokenizer, load_tokenizer, tokenizer_folder
from outlast_core.weights.pinning import Pinned


class Choice(NamedTuple):
    tokenizer: JobTokenizer
    settings: ChatSettings
    stop_ids: tuple[int, ...]
    """Those that the weights declare."""


class Inherited(NamedTuple):
    """What the model that a job starts from brings."""

    name: str
    folder: str
    stop_ids: tuple[int, ...]

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in storage.names(self.folder)


def inherited_from(origin: Pinned | None) -> Inherited | None:
    return Inherited(origin.source.uri, origin.tokenizer, origin.stop_ids) if origin else None


def job_tokenizer(model: ModelSpec, inherited: Inherited | None) -> Choice:
    """The spec's, else that of the weights, else `bytes`."""
    stop_ids, is_named = inherited.stop_ids if inherited else (), bool(model.tokenizer)
    if inherited and not is_named:
        if not inherited.has_tokenizer:
            raise InputError(
                f"spec.model.tokenizer: {inherited.name} has no tokenizer.json; name the one "
                "that the model was trained with"
            )
        model = model.model_copy(update={"tokenizer": inherited.folder})
    tokenizer = load_tokenizer(model)
    if is_named:
        # In another vocabulary, one of these ids may be a piece of text.
        added = tokenizer.backend.get_added_tokens_decoder()
        stop_ids = tuple(stop for stop in stop_ids if stop in added)
    folders = dict.fromkeys([*tokenizer_folder(model), *([inherited.folder] if inherited else [])])
    settings = read_settings(tokenizer, list(folders), model.chat_template)
    return Choice(tokenizer, settings, stop_ids)


def check_room_for_tokenizer(ours: dict[str, bytes], output: str) -> None:
    """The folder may hold only what an interrupted start of this job wrote."""
    folder = storage.join(output, "tokenizer")
    for name in storage.names(folder) if ours else ():
        is_draft = name.startswith(".")
        if not is_draft and (name not in ours or storage.read(f"{folder}/{name}") != ours[name]):
            raise InputError(
                f"spec.output: {folder} already holds {name}, and the job needs that folder for "
                "its own tokenizer. Choose another output."
            )


def write_tokenizer(contents: dict[str, bytes], output: str) -> dict[str, str]:
    """Returns a hash of each file, by its name."""
    for name, content in contents.items():
        storage.write(storage.join(output, "tokenizer", name), content)
    return {name: files.new_hash(content).hexdigest() for name, content in contents.items()}
