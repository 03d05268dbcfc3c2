"""The loop of the search. Whatever stops it, the best so far stands."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import TypeVar

from gnnprune.pipeline.search.bounds import held_back, too_few_samples
from gnnprune.pipeline.search.candidates import CandidateMaker, Made, file_of
from gnnprune.pipeline.search.steps import SearchStep, Stop, cut_bits, next_step
from gnnprune.reports.search import FLOAT, PLAIN_BITS, Candidate, Search
from gnnprune.results.networks import RESULT_FILES
from graphs.runtime.generating import GENERATING_FILES
from mlbase.errors import InputError, explain
from mlbase.io.files import read_json, reading, write_json
from mlbase.io.writing import remove_files
from mlbase.modules import release_memory
from mlbase.progress import OutOfTime, deadline, progress_bar
from mlbase.ranks import led
from pruning.recovery.training.retraining import seconds_per_epoch

Value = TypeVar("Value")
_STATE_FILE = "search.json"
# Beyond this, more passes over the same samples gain little.
_MOST_EPOCHS = 30
# If judging the original takes this share of the time, fitting 8-bit codes would cost a cut.
_HURRY = 0.05
# The caller also loads its choice, and writes a folder around the file.
_LAST_EXPORTS = 1.5


@dataclass(frozen=True)
class _Failure:
    """`reason` is None if the time ran out."""

    reason: str | None


@dataclass
class Searcher:
    """It has `time_limit` seconds from when the caller `started`, by `time.monotonic`. If there
    is someone to `tell` of each candidate, all that a later process needs to go on is saved. The
    network is analysed only once plain 8 bits are judged. If the caller `exports` its choice
    again, it leaves time for that."""

    search: Search
    maker: CandidateMaker
    time_limit: float
    started: float
    tell: Callable[[str], None] | None = None
    exports: bool = False
    best: Made | None = field(default=None, init=False)
    """The chosen candidate, unless an earlier process made it."""
    interrupted: bool = field(default=False, init=False)
    _stop: Stop | None = field(default=None, init=False)
    _why_uncut: str = field(default="", init=False)
    _longest: float = field(default=0.0, init=False)

    def run(self) -> Search:
        notes = []
        try:
            pending = led(self._begin)
            self.search = led(lambda: self.search)
            self.maker.hurried = self.search.tried[0].seconds > _HURRY * self.time_limit
            notes += self._go_on(pending)
        except OSError as error:
            # A run's folder keeps the best so far, and the run goes on once there is room.
            if self.tell or not self.search.tried:
                raise
            notes.append(f"The search could not go on, so this is the best so far: {error}")
        else:
            notes += [self._why_uncut, _why_unchanged(self.search), too_few_samples(self.search)]
        by_time, table = self._stop is Stop.OUT_OF_TIME, self.maker.driver.deployment.table
        return replace(
            self.search,
            seconds=self._spent,
            notes=tuple(filter(None, notes)),
            held_back=held_back(self.search, by_time=by_time) if self._stop else "",
            predicted_for=table.machine if table else "",
        )

    def _go_on(self, pending: SearchStep | None) -> list[str]:
        """Returns why it ended early, if it did."""
        try:
            with progress_bar("searching", round(self.time_limit), timed=True) as bar:
                while isinstance(step := pending or led(self._plan), SearchStep):
                    bar.set_description_str(f"best so far, {self.search.headline}", False)
                    bar.update(min(self._spent, self.time_limit) - bar.n)
                    self._try(step)
                    self.search, pending = led(lambda: self.search), None
            self._stop = step
        except OutOfTime:
            self._stop = Stop.OUT_OF_TIME
            return ["The time limit ended the search, so this is the best so far."]
        except KeyboardInterrupt:
            self.interrupted = True
            return ["The search was interrupted, so this is the best so far."]
        return []

    @property
    def _spent(self) -> float:
        return time.monotonic() - self.started

    @property
    def _left(self) -> float:
        reserved = self.exports * _LAST_EXPORTS * self.maker.judge.export_seconds
        return self.time_limit - self._spent - reserved

    def _begin(self) -> SearchStep | None:
        """Measure the original, or take up the search and the step that were left."""
        judge, original = self.maker.judge, self.maker.original
        if self.tell and (path := self.maker.folder / _STATE_FILE).exists():
            state = read_json(path)
            with reading(path):
                self.search = Search.from_json(state)
                self.started -= self.search.seconds
                # In format 2, a step also says which distance is worth a file.
                step = {name: x for name, x in (state["step"] or {}).items() if name != "reach"}
                return SearchStep(**step) if step else None
        start, quality = time.monotonic(), judge.meter.of_original()
        if not math.isfinite(quality.before):
            raise InputError(
                f"The original's {quality.name} is {quality.before}, so no drop is known."
            )
        if not (quality.in_percent or quality.before):
            raise InputError(f"The original's {quality.name} is 0, so no drop is a percent of it.")
        original = replace(original, quality=quality)
        try:
            judge.export(original, judge.original)
            cost = judge.cost(original, judge.original)
        except OSError:
            if not self.tell:
                self._record(Candidate(quality=quality, bound=0.0), Made(original, original))
            raise
        first = Candidate(quality=quality, cost=cost, exported=True, bound=0.0)
        first = replace(first, first_token_ms=judge.first_token_ms(judge.original))
        self._record(replace(first, seconds=time.monotonic() - start), Made(original, original))
        return None

    def _plan(self) -> SearchStep | Stop:
        """Whether a cut is possible, and how long retraining takes, show only at the first one."""
        is_known = self.maker.stage or self._why_uncut
        return next_step(
            self.search,
            self.maker.judge.aim.narrower,
            bits_first=self.maker.judge.aim.bits_first,
            can_cut=not self._why_uncut,
            has_new_data=not self.maker.driver.sample.is_all,
            left=self._left,
            longest=self._longest if is_known else self.time_limit,
        )

    def _try(self, step: SearchStep) -> None:
        maker, place = self.maker, len(self.search.tried)
        self._save(step)
        if step.kept < 1 and not self._is_ready():
            return
        start, choice = time.monotonic(), None
        if step.kept < 1:
            choice = self._attempt(lambda: maker.cut(step, place))
        if step.seconds and choice and not isinstance(choice, _Failure):
            step = led(lambda: self._in_time(step))
            start -= time.monotonic()
            try:
                maker.retrain(step, place, choice)
            except Exception as error:  # The user's loader may raise anything.
                choice = _Failure(explain(error))
            start += time.monotonic()

        def finish() -> None:
            best = file_of(maker.folder, self.search.chosen), self.search.best.cost or 0.0
            # A predicted cost is no time of this machine's.
            maker.judge.rival = None if maker.driver.deployment.table else best
            candidate, made = maker.finish(step, file_of(maker.folder, place), self.search)
            self._record(replace(candidate, seconds=time.monotonic() - start), made)

        if failure := choice if isinstance(choice, _Failure) else self._attempt(finish):
            seconds = time.monotonic() - start
            failed = Candidate(
                step.kept, step.bits, step.seconds, error=failure.reason, trial=step.trial
            )
            led(lambda: self._record(replace(failed, seconds=seconds), None))

    def _in_time(self, step: SearchStep) -> SearchStep:
        """The cut may have been slower than planned, and a resumed run has scored again. After
        retraining it is judged in float, as the original was, and then gets its file."""
        uncut = (x for x in self.search.tried if x.kept == 1 and x.bits in (step.bits, PLAIN_BITS))
        left = self._left - self.search.tried[0].seconds - max(x.seconds for x in uncut)
        return replace(step, seconds=min(step.seconds, max(round(left, 3), 1e-3)))

    def _is_ready(self) -> bool:
        """Analyse and score, the first time."""
        maker = self.maker
        if maker.stage:
            return True

        def prepare() -> float:
            maker.stage = stage = maker.driver.pruning
            stage.analysis.check_prunable()
            if stage.analysis.program.parts:
                raise InputError(stage.analysis.program.why_parts)
            bits = cut_bits(self.search)
            base = next(i for i, x in enumerate(self.search.tried) if x.bits == bits)
            maker.score(file_of(self.maker.folder, base), integer=bits < FLOAT)
            if not any(x.requires_grad for x in stage.analysis.model.parameters()):
                return 0.0
            batches = (task := stage.analysis.task).batches(maker.train)
            return _MOST_EPOCHS * seconds_per_epoch(stage.analysis.model, batches, task)

        if isinstance(longest := self._attempt(prepare), _Failure):
            maker.stage, self._why_uncut = None, f"No cut was tried: {longest.reason}"
            return False
        maker.stage, self._longest = maker.stage or maker.driver.pruning, longest
        return True

    def _attempt(self, work: Callable[[], Value]) -> Value | _Failure:
        """On rank 0, within the time limit."""

        def guarded() -> Value | _Failure:
            release_memory(self.maker.driver.original)
            try:
                with deadline(time.monotonic() + self._left):
                    return work()
            except OutOfTime:
                return _Failure(None)
            except OSError:
                raise
            except Exception as error:  # It is listed with its reason, and the search goes on.
                reason = str(error) if isinstance(error, InputError) else explain(error)
                # It goes into the model card, which people pass on.
                return _Failure(reason.replace(str(self.maker.folder), "."))

        if isinstance(outcome := led(guarded), _Failure) and outcome.reason is None:
            raise OutOfTime
        return outcome

    def _record(self, candidate: Candidate, made: Made | None) -> None:
        search, place = self.search, len(self.search.tried)
        if candidate.quality and candidate.cost is None and candidate.kept < 1:
            uncut = next(x for x in search.tried if x.bits == candidate.bits)
            candidate = replace(candidate, cost=candidate.kept * (uncut.cost or 0))
        search, folder = (
            replace(search, tried=(*search.tried, candidate)),
            file_of(self.maker.folder, place).parent,
        )
        if made and search.chosen == place:
            if self.tell:
                made.result.save(folder)
            self.best = made
        elif candidate.kept < 1:
            remove_files(folder, {*RESULT_FILES, *GENERATING_FILES})
        self.search = search
        self._save(None)
        if self.tell:
            quality, left = candidate.quality, max(0.0, self._left)
            outcome = quality.show(quality.after) if quality else f"failed: {candidate.error}"
            self.tell(
                f"{candidate.name}: {outcome}. {left:.0f} s left. Best so far, {search.headline}."
            )

    def _save(self, step: SearchStep | None) -> None:
        if self.tell:
            state = replace(self.search, seconds=self._spent).to_json()
            state |= {"step": step and asdict(step)}
            write_json(self.maker.folder / _STATE_FILE, state)


def _why_unchanged(search: Search) -> str:
    if search.chosen:
        return ""
    if any(x.is_within(search.max_drop) for x in search.tried[1:]):
        return (
            f"Nothing within the budget has less {search.minimize}, so the result is the original."
        )
    return f"Nothing is surely within a drop of {search.max_drop:g}, so the result is the original."
