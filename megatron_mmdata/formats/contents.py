"""What a source's paths hold: its shards with their splits, and the files that were passed over."""

from dataclasses import dataclass, field
from typing import Any

from ..config.sections import Split
from .records import ShardFile


@dataclass
class Contents:
    shards: list[ShardFile] = field(default_factory=list)
    passed_over: dict[str, str] = field(default_factory=dict)
    """Why, by path."""
    remarks: list[str] = field(default_factory=list)
    """What the user may not have meant."""
    is_divided: bool = False
    """Whether a manifest gives all the splits, so that the recipe holds nothing else out."""

    def add(self, other: "Contents") -> None:
        self.shards += other.shards
        self.passed_over |= other.passed_over
        self.remarks += other.remarks
        self.is_divided |= other.is_divided

    def own_splits(self) -> set[str]:
        """The held-out splits that have files of their own."""
        return {shard.split for shard in self.shards if shard.split and shard.split != "train"}

    def shares(self, asked: Split) -> Split:
        """What is held out of the other files, of what the recipe asks for."""
        return Split() if self.is_divided else asked.without(self.own_splits())

    def has_split(self, split: str, asked: Split) -> bool:
        has_others = any(shard.split in (None, "train") for shard in self.shards)
        return split in self.own_splits() or (has_others and (split == "train" or vars(self.shares(asked))[split] > 0))

    def splits_read(self, split: str) -> tuple[str | None, ...]:
        """The `split` of the shards that a stream of this split reads."""
        return (split,) if split in self.own_splits() else (None, "train")

    def stored(self) -> list[Any]:
        return [self.shards, self.passed_over, self.remarks, self.is_divided]

    @classmethod
    def from_stored(cls, stored: list[Any]) -> "Contents":
        return cls(list(map(ShardFile.from_stored, stored[0])), *stored[1:])
