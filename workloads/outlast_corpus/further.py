"""Prepares further sources for a job whose output already holds its tokenizer.

A phase's sources always come this way, so their tokens do not depend on when the phase was added.
"""

from outlast_api.job import JobSpec
from outlast_api.model_spec import ModelSpec
from outlast_core import storage
from outlast_core.data.prepared import PreparedSource
from outlast_core.data.tokenizer import stored_tokenizer
from outlast_core.planning.resolved import ResolvedJob
from outlast_core.planning.source_keys import NamedSources
from outlast_core.weights.outputs import stop_ids_of
from outlast_corpus.conversations import encode_sources, list_conversations, open_encoder
from outlast_corpus.job_tokenizer import Inherited
from outlast_corpus.prepare import prepare_listed
from outlast_corpus.sources import Progress, list_sources


def prepare_further(
    wanted: NamedSources, spec: JobSpec, job: ResolvedJob, home: str, progress: Progress
) -> dict[str, PreparedSource]:
    """By key. The tokenizer is that of the output `home`, and the tokens go to `spec.output`."""
    if not wanted:
        return {}
    if spec.objective == "pretrain":
        listed = list_sources(spec, progress, wanted.values())
        tokenizer = stored_tokenizer(home) if job.data.tokenizer else None
        sources, _ = prepare_listed(listed, spec, tokenizer, job.model.vocab_size, progress)
    else:
        listed = list_conversations(spec, progress, wanted.values())
        stored = Inherited(home, storage.join(home, "tokenizer"), tuple(stop_ids_of(job)))
        with open_encoder(ModelSpec.model_construct(), stored) as encoder:
            sources, _ = encode_sources(listed, spec, encoder, progress)
    pairs = zip(wanted, sources, strict=True)
    return {key: source.model_copy(update={"key": key}) for key, source in pairs}
