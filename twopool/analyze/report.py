"""All that `twopool analyze` found, and what the reader must know to trust it."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cache
from typing import Self

from twopool.analyze.advice import Advice, Adviser, Question, Study, Trial
from twopool.analyze.profile import Profile, profile
from twopool.analyze.trace import MOST_MESSAGES, Trace
from twopool.config import Kind
from twopool.operate.live import Progress

MANY_SLOTS = 1000

_ASK_FOR_KIND = (
    "For advice, say with --kind what a message means. payload: it carries its data. "
    "reference: it names something to go and read. signal: its body means nothing. "
    "counter: each one counts. The table holds for references only."
)


@dataclass(frozen=True)
class Report:
    trace: Trace
    question: Question
    profile: Profile
    study: Study

    @classmethod
    def of(cls, trace: Trace, question: Question, progress: Progress) -> Self:
        question = question._replace(kind=question.kind or trace.heading.kind)
        profiled = cache(lambda: profile(trace))
        study = Adviser(trace, question).study(progress, meanwhile=profiled)
        return cls(trace, question, profiled(), study)

    def as_json(self) -> dict[str, object]:
        heading, advice = self.trace.heading, self.study.advice
        return {
            "source": heading.source,
            "key": heading.key,
            "kind": self.question.kind,
            "cost": self.question.cost,
            "missed": heading.missed,
            **asdict(self.profile),
            "replayed": self.study.replayed,
            "settings": list(map(_as_json, self.study.trials)),
            "advice": advice and _advice_as_json(advice),
            "notes": self.notes(),
        }

    def notes(self) -> list[str]:
        if not self.trace:
            hint = " On a direct exchange, --key must be the exact routing key."
            return ["No message came." + ("" if self.trace.heading.route else hint)]
        return [*self._about_the_trace(), *self._about_the_advice()]

    def _about_the_trace(self) -> Iterator[str]:
        if self.trace.heading.missed:
            yield "Some messages were missed, because the listener fell behind: counts are too low."
        if len(self.trace) == MOST_MESSAGES:
            yield f"Listening ended at the limit of {MOST_MESSAGES:,} messages."
        if self.profile.without_key:
            yield f"{self.profile.without_key:,} message(s) lack the key, and would never fold."
        if self.study.replayed < len(self.trace):
            yield f"Settings were tried on the first {self.study.replayed:,} messages."

    def _about_the_advice(self) -> Iterator[str]:
        question, advice = self.question, self.study.advice
        if question.kind is None:
            yield _ASK_FOR_KIND
        if question.cost is None:
            yield "For advice, give the time of one run, as in --cost 20ms. The table assumes none."
        if question.kind is Kind.COUNTER and not question.batch:
            yield "A counter never folds. Batches need an @app.batch handler: then add --batch."
        if advice and question.kind is Kind.PAYLOAD and advice.trial.setting.window:
            yield "Use this window only if two messages with the same key are the same work."
        if advice and advice.busy_slots > MANY_SLOTS:
            yield "That is a lot for one process: share it among several, with TWOPOOL_DEDUP_URL."


def _as_json(trial: Trial) -> dict[str, object]:
    setting, result = trial
    return {
        "setting": setting.name,
        "runs": result.runs,
        "saved_share": result.saved_share,
        "mean_delay": result.mean_delay,
        "longest_delay": result.longest_delay,
    }


def _advice_as_json(advice: Advice) -> dict[str, object]:
    return _as_json(advice.trial) | {"busy_slots": advice.busy_slots, "toml": advice.toml}
