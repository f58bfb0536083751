"""datatrove's side of corpus.py, with the fastest settings that still suit English and Chinese.

    python corpus_datatrove.py STAGE INPUT OUTPUT WORKERS TOKENIZER LANGUAGE_MODEL

Words come from one regular expression, not from spaCy and jieba. Text is only lower-cased, hashes
have 32 bits, and the output is not compressed.
"""

import re
import sys
from functools import cache

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter, LambdaFilter
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import MegatronDocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.hashing import HashConfig
from datatrove.utils.text import TextNormConfig
from datatrove.utils.word_tokenizers import WordTokenizer

WORD = re.compile(r"[\u3400-\u9fff]|[^\W\u3400-\u9fff]+")


class RegexWords(WordTokenizer):
    def word_tokenize(self, text):
        return WORD.findall(text)

    sent_tokenize = span_tokenize = None


class IsEnglishOrChinese:
    """LanguageFilter would download a model. This is the one that Outlast uses."""

    def __init__(self, path):
        self.path = path

    def __call__(self, document):
        (label,), _ = _model(self.path).predict(document.text.replace("\n", " "))
        return label in ("__label__en", "__label__zh")


@cache
def _model(path):
    import fasttext

    return fasttext.load_model(path)


def steps(stage, source, output, workers, tokenizer, language_model):
    """Each pipeline, with its number of tasks."""
    reader, writer = JsonlReader(source), JsonlWriter(f"{output}/kept", compression=None)
    if stage == "tokenize":
        end = "<｜end▁of▁sentence｜>"
        encoder = MegatronDocumentTokenizer(f"{output}/kept", None, tokenizer, end, batch_size=256)
        return [([reader, encoder], workers)]
    if stage == "filter":
        quality = GopherQualityFilter(
            min_avg_word_length=None, min_stop_words=None, language=RegexWords()
        )
        repetition = GopherRepetitionFilter(language=RegexWords())
        language = LambdaFilter(IsEnglishOrChinese(language_model))
        return [([reader, language, quality, repetition, writer], workers)]
    config = minhash.MinhashConfig(
        norm_config=TextNormConfig(True, False, False, False, False),
        hash_config=HashConfig(precision=32),
    )
    signatures, pairs, removed = (f"{output}/{name}" for name in ("signatures", "pairs", "removed"))
    return [
        ([reader, minhash.MinhashDedupSignature(signatures, config, RegexWords())], workers),
        ([minhash.MinhashDedupBuckets(signatures, pairs, config=config, lines_to_buffer=1000)], 14),
        ([minhash.MinhashDedupCluster(pairs, removed, config, lines_to_buffer=1000)], 1),
        ([reader, minhash.MinhashDedupFilter(removed, lines_to_buffer=1000), writer], workers),
    ]


def main(stage, source, output, workers, *files):
    for number, (pipeline, tasks) in enumerate(steps(stage, source, output, int(workers), *files)):
        logs = f"{output}/logs/{number}"
        LocalPipelineExecutor(
            pipeline, tasks, min(tasks, int(workers)), logs, start_method="fork"
        ).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
