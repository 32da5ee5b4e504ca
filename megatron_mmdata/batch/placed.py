"""Where a segment of a row is from."""

from typing import NamedTuple

from ..index.lookup import document_id
from ..index.shard import Shard


class Placed(NamedTuple):
    source: str
    shard: Shard
    document: int
    """Its record's number in the shard."""
    start: int
    """Of the segment, in the document's tokens."""
    length: int

    def id(self) -> str:
        """What `exclude` takes."""
        return document_id(self.source, self.shard, self.shard.key(self.shard.arrays(), self.document))
