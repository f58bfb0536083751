"""`outlast corpus filter`."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from outlast_api.errors import InputError
from outlast_core import storage
from outlast_core.data import files
from outlast_core.data.listing import list_source
from outlast_corpus.filtering.models import Scorer, language_of, languages
from outlast_corpus.filtering.overlap import read_index, write_index
from outlast_corpus.filtering.rules import RULES, Flags, Measures
from outlast_corpus.stages.inputs import Input
from outlast_corpus.stages.pieces import Documents, Piece
from outlast_corpus.stages.results import Counts, Verdict, Writing, write_all, write_piece
from outlast_corpus.stages.settings import ANY_LANGUAGE, FilterSettings, Kind
from outlast_corpus.stages.splitting import split
from outlast_corpus.stages.stage import Session, Stage
from outlast_corpus.text.characters import HAN, KANA
from outlast_corpus.text.words import Words, blocks

_LEAST_LIKELIHOOD = 0.3
# The words of code and mathematics are no language's, so these go only on a clear finding.
_CLEAR_LIKELIHOOD = 0.8


@dataclass(frozen=True)
class _Judge:
    settings: FilterSettings
    scorer: Scorer | None
    index: str | None

    def verdicts(self, words: Words, kind: Kind) -> dict[int, Verdict]:
        """The first reason that applies to each document that goes."""
        found: dict[int, Verdict] = {}

        def add(failures: dict[str, Flags]) -> None:
            for rule, flags in failures.items():
                for row in np.flatnonzero(flags).tolist() * (rule not in self.settings.skip_rules):
                    found.setdefault(row, Verdict(rule))

        measures = Measures(words, kind)
        add(measures.before_language(self.settings.min_words))
        is_known = np.zeros(len(words.texts), bool)
        # The model takes much Chinese for Japanese or Wu, and the script says it at no cost.
        han, kana = measures.count(HAN), measures.count(KANA)
        is_chinese = (han > 0.3 * words.counts) & (kana < 0.2 * han)
        for row, text in enumerate(words.texts):
            if row not in found and kind != "code":
                language, likelihood = ("zh", 1.0) if is_chinese[row] else language_of(text)
                is_known[row] = language in ("en", "zh")
                if self._is_foreign(language, likelihood, measures.is_prose[row]):
                    found[row] = Verdict("language", f"{language} {likelihood:.2f}")
        add(measures.after_language(is_known))
        for row, place in read_index(self.index).overlaps(words).items() if self.index else ():
            found.setdefault(row, Verdict("evaluation", place))
        for row, text in enumerate(words.texts):
            score = self.scorer.score(text) if self.scorer and row not in found else 1
            if score < self.settings.min_score:
                found[row] = Verdict("model", f"{score:.3f}")
        return found

    def _is_foreign(self, language: str, likelihood: float, is_prose: bool) -> bool:
        wanted = self.settings.languages
        if ANY_LANGUAGE in wanted or "language" in self.settings.skip_rules:
            return False
        if language in wanted:
            return is_prose and likelihood < _LEAST_LIKELIHOOD
        return is_prose or likelihood >= _CLEAR_LIKELIHOOD


@dataclass(frozen=True)
class Filter:
    """Settings whose names and files have been checked."""

    settings: FilterSettings
    scorer: Scorer | None
    evaluations: Input

    @classmethod
    def checked(cls, settings: FilterSettings, output: str) -> Filter:
        for rule in set(settings.skip_rules) - set(RULES):
            raise InputError(f"skipRules: expected one of {', '.join(RULES)}, not {rule!r}")
        for language in set(settings.languages) - {ANY_LANGUAGE}:
            languages().check_label(language, "languages")
        scorer, evaluations = None, Input("evaluations")
        if settings.model and settings.label:
            with files.first_reading("model"):
                scorer = Scorer(
                    settings.model, files.current_version(settings.model), settings.label
                )
            scorer.classifier.check_label(settings.label, "label")
        with files.first_reading("evaluations"):
            for uri in settings.evaluations:
                evaluations.files.update(list_source(uri, output, any_name=True).texts)
        return cls(settings, scorer, evaluations)

    def run(
        self, inputs: list[Input], output: str, writing: Writing, session: Session
    ) -> list[Counts]:
        model = Input("model", files={self.scorer.uri: self.scorer.version} if self.scorer else {})
        settings = self.settings.model_dump() | writing.as_settings()
        stage = Stage("filter", inputs, output, settings, session, [model, self.evaluations])
        return stage.complete(partial(self._steps, stage, writing), list[Counts])

    def _steps(self, stage: Stage, writing: Writing) -> list[Counts]:
        index = storage.join(stage.work, "evaluations") if self.evaluations.files else None
        if index:
            task = partial(write_index, list(self.evaluations.files), index)
            stage.step("reading evaluations", [task], type(None))
        pieces, judge = (
            split(stage, writing.skip_bad_records),
            _Judge(self.settings, self.scorer, index),
        )
        tasks = [partial(_filter, piece, judge, stage.output, writing) for piece in pieces]
        return write_all(stage, "judging", pieces, tasks)


def _filter(piece: Piece, judge: _Judge, output: str, writing: Writing) -> Counts:
    documents = Documents(piece)
    verdicts = {
        first + row: verdict
        for first, words in blocks(documents.texts)
        for row, verdict in judge.verdicts(words, piece.source.kind).items()
    }
    return write_piece(documents, verdicts, output, writing)
