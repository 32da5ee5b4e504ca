"""Numbers a source's rows on through the phases that change its `seq_length` or its files.

A SourcePlan has the rows on one set of terms. A Subset joins such plans, and is what the blend draws from.
"""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from ..errors import DataError
from .blocks import units_marked
from .position import Standing, SubsetPosition, UnitRanges
from .rows import Amount, SourcePlan, Terms
from .rows import RowRange as RowRange
from .rows import document_number as document_number

RetiredSource = dict[str, Any]
"""A RetiredSource is what the rest of a stream needs to know of a source that gives no more rows, as JSON.

It has the `rows` that the source gave and their `progress`, as [epochs, tokens]. It also has the answer to each
question that the blend has asked about the source's size: `epoch_rows`, and `tokens_a_row ROWS SEQ_LENGTH`.
"""


class Subset(ABC):
    """A Subset is what is shuffled and packed on its own: a source or, with buckets, one bucket of a source.

    A `row` here is one of its own, and a `stream_row` is one of the whole stream. This is not thread-safe.
    """

    def __init__(self, source: str, bucket: int | None, max_epochs: float | None) -> None:
        self.source = source
        self.bucket = bucket
        self.max_epochs = max_epochs

    @property
    @abstractmethod
    def plan(self) -> SourcePlan:
        """Returns the plan of whole epochs of the subset's first units, at the recipe's first `seq_length`."""

    @property
    def unit_changes(self) -> Collection[int]:
        """Returns the rows of the stream at which units join or leave."""
        return ()

    @abstractmethod
    def change(self, row: int, stream_row: int, seq_length: int | None) -> None:
        """Gives the rows from this one on the units of that row of the stream, and any new length.

        None of them may have been asked for yet.
        """

    @abstractmethod
    def position(self, rows: int, stream_row: int) -> SubsetPosition:
        """Returns where the subset stands once it has given so many of the rows before `stream_row`."""

    @abstractmethod
    def resumed(self, position: SubsetPosition | None, stream_row: int, seq_length: int | None) -> "Subset":
        """Returns a copy that starts at a position, or has given no row. A phase may have set `seq_length`."""

    @abstractmethod
    def ranges(self, row: int, count: int) -> list[RowRange]:
        """Returns where `count` consecutive rows lie."""

    @abstractmethod
    def reach(self, rows: int) -> int:
        """Plans the first rows, and returns how many rows are planned with them."""

    @abstractmethod
    def epoch_rows(self, stream_row: int = 0) -> int:
        """Returns the rows in a first epoch of the units that it has at a row of the stream, at the first length."""

    @abstractmethod
    def size_for_blend(self, stream_row: int) -> int:
        """Returns `epoch_rows`, and remembers that the blend has depended on it from that row on."""

    @abstractmethod
    def tokens_per_row(self, rows: int, stream_row: int) -> Fraction:
        """Returns the mean tokens in a row since the last change, as far as the first rows' windows show it."""

    @abstractmethod
    def exceeds(self, rows: int, epochs: float) -> bool:
        """Returns whether the first rows go on past so many epochs."""

    @abstractmethod
    def progress(self, rows: int) -> Amount:
        """Returns how much of the subset its first rows hold."""

    @abstractmethod
    def units_in(self, rows: int) -> list[int]:
        """Returns the units of the blocks that the first rows lie in."""

    @abstractmethod
    def first_among(self, documents: Collection[int], first: int, end: int) -> int | None:
        """Returns the first of these `document_number`s that is in the rows from `first` to `end`, if any is."""

    @abstractmethod
    def retirement_record(self, rows: int) -> RetiredSource | None:
        """Returns what can stand in for the source once it has given so many rows and will give no more."""

    @abstractmethod
    def start_indexing(self) -> None:
        """Has the first block made ready in the background."""

    @abstractmethod
    def stop_indexing(self) -> None:
        """Stops the work in the background, until more rows are read."""

    @abstractmethod
    def save(self) -> None:
        """Stores the counts of rows for the next job."""


@dataclass
class _Stretch:
    """A _Stretch is the rows of a subset between two changes."""

    first_row: int
    terms: Terms
    since: int
    """The row of the stream at which the first change that no row has followed was made."""
    plan: SourcePlan | None = None
    """A stretch gets its plan when it is first read."""
    rows_before_plan: int = 0
    tokens_before_plan: int = 0
    """These turn the plan's numbers into the subset's."""
    is_resumed: bool = False
    """Whether its plan began in an earlier job, at a row that is not the stretch's first."""


class _Answer(NamedTuple):
    """An _Answer is what the blend was told about a subset's size, with the first row of the stream that it shaped."""

    value: int | str
    stream_row: int


class OpenSubset(Subset):
    """An OpenSubset is a Subset whose files are there.

    `units` has its units from each row of the stream on, beginning with 0. With an `origin`, it goes on from there.
    """

    def __init__(
        self,
        source: str,
        plan: SourcePlan,
        bucket: int | None,
        max_epochs: float | None,
        units: Mapping[int, UnitRanges],
        origin: SubsetPosition | None = None,
    ) -> None:
        super().__init__(source, bucket, max_epochs)
        self._first_plan = plan
        self._units = dict(sorted(units.items()))
        self._unit_starts = list(self._units)
        self._phase_length = 0
        """The `seq_length` of the last phase that has set one."""
        self._answers: dict[str, _Answer] = {}
        self._whole_plans = {0: plan}
        """These count the rows of an epoch, for each set of units."""
        self._stretches = [_Stretch(0, plan.terms, since=0, plan=plan)]
        self._first_rows = [0]
        plan.next_units = self._units_after(0)
        if origin:
            self._start_at(origin, plan.terms, stream_row=0)

    @property
    def plan(self) -> SourcePlan:
        return self._first_plan

    @property
    def unit_changes(self) -> Collection[int]:
        return self._unit_starts[1:]

    def change(self, row: int, stream_row: int, seq_length: int | None) -> None:
        self._phase_length = seq_length or self._phase_length
        self._begin_stretch(row, self._terms_at(stream_row), stream_row)

    def position(self, rows: int, stream_row: int) -> SubsetPosition:
        last = self._stretch_ending(rows)
        standing = None
        tokens = 0
        if rows or last.is_resumed:
            standing = self._plan_of(last).standing(rows - last.rows_before_plan)
            tokens = last.tokens_before_plan + standing["tokens"]
        following = self._stretches[bisect.bisect_right(self._first_rows, rows) - 1]
        return SubsetPosition(
            rows=rows,
            tokens=tokens,
            standing=standing,
            is_changed=following is not last and following.since < stream_row,
            answers={key: answer.value for key, answer in self._answers.items() if answer.stream_row < stream_row},
        )

    def resumed(self, position: SubsetPosition | None, stream_row: int, seq_length: int | None) -> Subset:
        copy = OpenSubset(self.source, self._first_plan, self.bucket, self.max_epochs, self._units)
        copy._phase_length = seq_length or 0
        terms = copy._terms_at(stream_row - 1)
        copy._begin_stretch(0, terms, stream_row - 1)
        if position:
            copy._answers = {key: _Answer(value, -1) for key, value in position["answers"].items()}
            copy._start_at(position, terms, stream_row)
        return copy

    def ranges(self, row: int, count: int) -> list[RowRange]:
        last = self._stretches[-1]
        if last.plan and row >= last.first_row:
            return last.plan.ranges(row - last.rows_before_plan, count)
        ranges = []
        for plan, own_first, own_end in self._parts(row, row + count):
            ranges += plan.ranges(own_first, own_end - own_first)
        return ranges

    def reach(self, rows: int) -> int:
        if rows == self._first_rows[0]:
            return rows
        stretch = self._stretch_ending(rows)
        return self._plan_of(stretch).end_of_window(rows - 1 - stretch.rows_before_plan) + stretch.rows_before_plan

    def epoch_rows(self, stream_row: int = 0) -> int:
        start = self._start_of_units(stream_row)
        answer = self._answers.get(_epoch_rows_key(start))
        if answer:
            return int(answer.value)
        if start not in self._whole_plans:
            terms = self._first_plan.terms._replace(units=self._units[start])
            self._whole_plans[start] = self._first_plan.starting_with(terms)
        return self._whole_plans[start].epoch_rows()

    def size_for_blend(self, stream_row: int) -> int:
        rows = self.epoch_rows(stream_row)
        self._answers.setdefault(_epoch_rows_key(self._start_of_units(stream_row)), _Answer(rows, stream_row))
        return rows

    def tokens_per_row(self, rows: int, stream_row: int) -> Fraction:
        last = self._stretches[-1]
        tokens = self._plan_of(last).tokens_per_row(rows - last.rows_before_plan)
        self._answers.setdefault(_tokens_per_row_key(rows, self._phase_length), _Answer(str(tokens), stream_row))
        return tokens

    def exceeds(self, rows: int, epochs: float) -> bool:
        if rows == 0:
            return False
        stretch = self._stretch_ending(rows)
        return self._plan_of(stretch).exceeds(rows - stretch.rows_before_plan, epochs)

    def progress(self, rows: int) -> Amount:
        stretch = self._stretch_ending(rows)
        epochs, tokens = self._plan_of(stretch).progress(rows - stretch.rows_before_plan)
        return Amount(epochs, stretch.tokens_before_plan + tokens)

    def units_in(self, rows: int) -> list[int]:
        stretch = self._stretch_ending(rows)
        return self._plan_of(stretch).units_in(rows - stretch.rows_before_plan)

    def first_among(self, documents: Collection[int], first: int, end: int) -> int | None:
        for plan, own_first, own_end in self._parts(first, end):
            document = plan.first_among(documents, own_first, own_end)
            if document is not None:
                return document
        return None

    def retirement_record(self, rows: int) -> RetiredSource | None:
        if self.bucket is not None:  # a GoneSubset stands for a whole source, and cannot answer for each bucket
            return None
        # A GoneSubset does not know when its units changed, so a blend by its sizes can only go on from a Position.
        answers = {} if self.unit_changes else {key: answer.value for key, answer in self._answers.items()}
        return {**answers, "rows": rows, "progress": list(self.progress(rows))}

    def start_indexing(self) -> None:
        self._plan_of(self._stretches[bisect.bisect_right(self._first_rows, self._first_rows[0]) - 1]).start_indexing()

    def stop_indexing(self) -> None:
        self._first_plan.stop_indexing()

    def save(self) -> None:
        for plan in {*self._whole_plans.values(), *(stretch.plan for stretch in self._stretches)}:
            if plan:
                plan.save()

    def _start_at(self, origin: SubsetPosition, terms: Terms, stream_row: int) -> None:
        """Has the subset begin at a position. If that was reached on other terms, its block is packed anew on these."""
        standing = origin["standing"]
        if standing is None:
            return
        earlier_terms = _terms_of(standing)
        plan = self._first_plan.resumed(standing, earlier_terms)
        plan.next_units = self._units_after(stream_row - 1)
        rows = origin["rows"]
        before_plan = (rows - standing["rows"], origin["tokens"] - standing["tokens"])
        self._stretches = [_Stretch(rows, earlier_terms, -1, plan, *before_plan, is_resumed=True)]
        self._first_rows = [rows]
        if origin["is_changed"] or earlier_terms != terms or not plan.has_rules_of(standing):
            self._begin_stretch(rows, terms, stream_row - 1)

    def _begin_stretch(self, row: int, terms: Terms, stream_row: int) -> None:
        last = self._stretches[-1]
        if last.first_row < row or last.is_resumed:
            self._stretches.append(_Stretch(row, terms, stream_row))
            self._first_rows.append(row)
        elif last.terms != terms:  # the last stretch has given no row
            self._stretches[-1] = _Stretch(row, terms, last.since)

    def _plan_of(self, stretch: _Stretch) -> SourcePlan:
        """Returns a stretch's plan, which it makes from where the one before it stops."""
        while stretch.plan is None:
            number, planless = next((number, each) for number, each in enumerate(self._stretches) if not each.plan)
            if number == 0:
                plan = self._first_plan.starting_with(planless.terms)
            else:
                earlier = self._stretches[number - 1]
                standing = self._plan_of(earlier).standing(planless.first_row - earlier.rows_before_plan)
                plan = self._first_plan.following(standing, planless.terms)
                planless.rows_before_plan = planless.first_row
                planless.tokens_before_plan = earlier.tokens_before_plan + standing["tokens"]
            plan.next_units = self._units_after(planless.since)
            planless.plan = plan
        return stretch.plan

    def _stretch_ending(self, rows: int) -> _Stretch:
        """Returns the stretch that has the last of the first rows, or else the first stretch. It has its plan."""
        stretch = self._stretches[max(0, bisect.bisect_left(self._first_rows, rows) - 1)]
        self._plan_of(stretch)
        return stretch

    def _parts(self, first: int, end: int) -> Iterator[tuple[SourcePlan, int, int]]:
        """Cuts the rows from `first` to `end` at each change, and yields each part's plan and its rows in that plan."""
        while first < end:
            following = bisect.bisect_right(self._first_rows, first)
            stop = min(end, self._first_rows[following]) if following < len(self._first_rows) else end
            stretch = self._stretches[following - 1]
            plan = self._plan_of(stretch)
            yield plan, first - stretch.rows_before_plan, stop - stretch.rows_before_plan
            first = stop

    def _terms_at(self, stream_row: int) -> Terms:
        seq_length = self._phase_length or self._first_plan.terms.seq_length
        return Terms(seq_length, self._units[self._start_of_units(stream_row)])

    def _start_of_units(self, stream_row: int) -> int:
        """Returns the row of the stream since which the subset has had the units that it has at this one."""
        return self._unit_starts[bisect.bisect_right(self._unit_starts, stream_row) - 1]

    def _units_after(self, stream_row: int) -> UnitRanges | None:
        """Returns the units after the first change that follows a row of the stream, if there is one."""
        following = bisect.bisect_right(self._unit_starts, max(0, stream_row))
        return self._units[self._unit_starts[following]] if following < len(self._unit_starts) else None


def _terms_of(standing: Standing) -> Terms:
    return Terms(standing["taken"][-1]["rules"]["seq_length"], units_marked(standing["bookmark"]))


class StandIn(Subset):
    """A StandIn is a Subset that has no files. It takes its place in the blend, and can give no row."""

    def __init__(self, source: str, max_epochs: float | None) -> None:
        super().__init__(source, None, max_epochs)

    @property
    def plan(self) -> SourcePlan:
        raise DataError(f"Source {self.source!r} has no files to read.")

    def position(self, rows: int, stream_row: int) -> SubsetPosition:
        return SubsetPosition(rows=rows, tokens=self.progress(rows).tokens, standing=None, is_changed=False, answers={})

    def resumed(self, position: SubsetPosition | None, stream_row: int, seq_length: int | None) -> Subset:
        return self

    def ranges(self, row: int, count: int) -> list[RowRange]:
        return self.plan.ranges(row, count) if count > 0 else []

    def reach(self, rows: int) -> int:
        return rows

    def size_for_blend(self, stream_row: int) -> int:
        return self.epoch_rows(stream_row)

    def units_in(self, rows: int) -> list[int]:
        return []

    def first_among(self, documents: Collection[int], first: int, end: int) -> int | None:
        return None

    def retirement_record(self, rows: int) -> RetiredSource | None:
        return None

    def start_indexing(self) -> None:
        pass

    def stop_indexing(self) -> None:
        pass

    def save(self) -> None:
        pass


class GoneSubset(StandIn):
    """A GoneSubset stands in for a retired source whose files have been removed.

    Where the other sources stand depends on how many rows this one gave. Plain weights tell that. If the blend went by
    the source's size, the answers come from the retirement record in a saved state.
    """

    def __init__(self, source: str, max_epochs: float | None, cause: str) -> None:
        """`cause` is the sentence that says which files were not found."""
        super().__init__(source, max_epochs)
        self.cause = cause
        self._record: RetiredSource = {}
        self._phase_length = 0
        self._position: SubsetPosition | None = None

    def recall(self, record: RetiredSource) -> None:
        """Takes the source's retirement record from a saved state."""
        self._record.update(record)

    @property
    def plan(self) -> SourcePlan:
        raise DataError(f"{self.cause} Its files are needed up to the row at which it is retired.")

    def change(self, row: int, stream_row: int, seq_length: int | None) -> None:
        self._phase_length = seq_length or self._phase_length

    def position(self, rows: int, stream_row: int) -> SubsetPosition:
        return self._position or super().position(rows, stream_row)

    def resumed(self, position: SubsetPosition | None, stream_row: int, seq_length: int | None) -> Subset:
        copy = GoneSubset(self.source, self.max_epochs, self.cause)
        copy._record = self._record  # the record may be recalled later
        copy._phase_length = seq_length or 0
        copy._position = position
        return copy

    def epoch_rows(self, stream_row: int = 0) -> int:
        return int(self._recalled(_epoch_rows_key(0)))

    def tokens_per_row(self, rows: int, stream_row: int) -> Fraction:
        return Fraction(self._recalled(_tokens_per_row_key(rows, self._phase_length)))

    def exceeds(self, rows: int, epochs: float) -> bool:
        return rows > 0 and rows > int(self._recalled("rows"))

    def progress(self, rows: int) -> Amount:
        if rows == self._record.get("rows"):
            return Amount(*self._record["progress"])
        return Amount(0.0, 0)

    def retirement_record(self, rows: int) -> RetiredSource | None:
        return self._record or None

    def _recalled(self, key: str) -> int | str:
        if key not in self._record:
            raise DataError(
                f"{self.cause} The blend has depended on its size, so its files may go only once a state has been "
                "saved after its last row. Resume from such a state, or restore them."
            )
        answer: int | str = self._record[key]
        return answer


def _epoch_rows_key(stream_row: int) -> str:
    """Returns the key of the answer of `epoch_rows`, for the units that a subset has from a row of the stream on."""
    return f"epoch_rows {stream_row}" if stream_row else "epoch_rows"


def _tokens_per_row_key(rows: int, seq_length: int) -> str:
    """Returns the key of an answer of `tokens_per_row`. The length is 0 until a phase has set one."""
    return f"tokens_a_row {rows} {seq_length}"
