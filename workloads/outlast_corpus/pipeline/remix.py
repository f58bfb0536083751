"""From domains' weights to sources' weights. No token is copied: the job mixes as it reads."""

from collections import Counter

from outlast_api.errors import InputError
from outlast_api.schema import Record
from outlast_corpus.pipeline.corpus_file import Corpus


class Domain(Record):
    tokens: int
    share: float
    """Of the run."""
    repeats: float
    """How often the run sees each of its tokens."""


def remix(corpus: Corpus, tokens: dict[str, int]) -> tuple[dict[str, Domain], dict[str, float]]:
    """The domains, and the weight of each source that has `tokens`."""
    domain_of, sizes = corpus.domains, Counter[str]()
    for source, count in tokens.items():
        sizes[domain_of[source]] += count
    wanted = corpus.weights or dict(+sizes)
    for name in (name for name in wanted if not sizes[name]):
        raise InputError(f"weights.{name}: nothing is left of this domain; remove it")
    length, domains = corpus.tokens or sizes.total(), {}
    for name, weight in wanted.items():
        share = weight / sum(wanted.values())
        domains[name] = Domain(
            tokens=sizes[name], share=share, repeats=share * length / sizes[name]
        )
    weights = {
        source: domains[domain_of[source]].share * count / sizes[domain_of[source]]
        for source, count in tokens.items()
        if count
    }
    return domains, weights
