"""A Position says where a stream stands, so that another job can go on from there without planning what came before.

It is plain JSON, and depends only on the stream and the row. A resume needs no more than the blocks that it names. A
later stage of training takes the places of its sources from it, and goes on under other settings.
"""

from collections import defaultdict
from typing import Any, TypedDict

UnitRanges = list[list[int]]
"""UnitRanges are some of a source's units, as the [first, end] of each run of consecutive numbers, in order."""


class Revision(TypedDict):
    """A Revision is a change of a source's units in the middle of an epoch."""

    start: int
    end: int
    """The block that was being read lay between these two places of the epoch's order."""
    unread: float
    """The share of that block that had not been read."""
    units: UnitRanges
    """The units that the source has had since."""


class Bookmark(TypedDict):
    """A Bookmark gives the order of an epoch's units, and marks one block in it."""

    epoch: int
    key: int
    units: UnitRanges
    """The order is the shuffle of these units by that key, and is then changed by each of the revisions."""
    revisions: list[Revision]
    block: int
    start: int
    end: int
    """The block lies between these two places of the order."""
    amount_before: int
    """The bytes or, under `shuffle: shards`, the documents of the epoch's earlier blocks."""


class Taken(TypedDict):
    """A Taken says which segments of a block were read under one set of rules.

    It can be understood with any of the block's units missing, so that those can be deleted.
    """

    rules: dict[str, Any]
    units: list[int]
    counts: list[int]
    """The segments of each unit, and then the leftovers of each."""
    first: int
    end: int
    """The last window lay between these two places of the block's shuffle. Everything before it was read."""
    bits: str
    cuts: list[list[int]]
    """These say what was read of that window, as the `Taken` of csrc/plan/rest.h does. The bits are in base 64."""


class Standing(TypedDict):
    """A Standing says where the rows of a SourcePlan stop. Rows and tokens count from the start of that plan."""

    rows: int
    tokens: int
    epoch: int
    """The epoch of the last row. It is not the bookmark's if every epoch repeats the first."""
    bookmark: Bookmark
    window: int
    rows_before_window: int
    tokens_before_window: int
    share_of_block: float
    """The share of the block that has been read."""
    share_before_plan: float
    """The share of the block that was read under earlier rules."""
    taken: list[Taken]
    """What has been read of the block under each set of rules, the present one last."""


class SubsetPosition(TypedDict):
    """A SubsetPosition says where a source, or one bucket of it, stands."""

    rows: int
    tokens: int
    """These two are what it has given to the stream."""
    standing: Standing | None
    """This is None if it has never been read."""
    is_changed: bool
    """Whether its length, its units or its rules have changed since its last row."""
    answers: dict[str, Any]
    """What the blend has asked about its size."""


class Entry(SubsetPosition):
    """An Entry is a subset's part of a Position."""

    source: str
    bucket: int | None
    weight: int
    """The subset's weight in the blend's present stage, or 0 if that stage takes no row from it."""
    is_exhausted: bool
    """Whether it has made its `max_epochs`."""


class StagePosition(TypedDict):
    """A StagePosition describes the stage of the blend in which the stream's last row lies."""

    start: int
    is_in_tokens: bool
    goes_by_size: bool


class Position(TypedDict):
    """A Position says where a stream stands after its first rows."""

    row: int
    stage: StagePosition | None
    """This is None at row 0."""
    subsets: list[Entry]


def units_in_use(position: Position) -> dict[str, list[int]]:
    """Returns the units of the block in which each source stands. A source that has never been read is left out."""
    units: dict[str, set[int]] = defaultdict(set)
    for entry in position["subsets"]:
        if entry["standing"]:
            units[entry["source"]].update(entry["standing"]["taken"][-1]["units"])
    return {source: sorted(numbers) for source, numbers in units.items()}


def units_of(ranges: UnitRanges) -> list[int]:
    """Returns the numbers that lie in the ranges, in order."""
    return [unit for first, end in ranges for unit in range(first, end)]
