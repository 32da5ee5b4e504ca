"""The document stage that reads the `keep` fields of a micro-batch's records from the index."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from ..batch.fields import Stages
from ..batch.kept import KeptFields, KeptSegment
from ..batch.token_values import KeptRecord, Path, keep_per
from ..encode.tokenize import delimiters_of
from ..errors import RecipeError
from ..index.catalog import Catalog
from ..index.format import Sections, record_of
from ..index.shard import Shard
from ..index.shards import Shards
from ..recipe.sections import Source
from ..storage.files import Range
from .documents import BadSamples, Documents, Segment
from .media import source_of
from .timesheet import Activity

SAMPLE_RECORDS = 64
"""What a field has a value for is settled by about so many records that have it."""
MIN_SAMPLED_UNITS = 4
MAX_SAMPLED_UNITS = 16


class KeptStage:
    """Adds the `keep` fields. A record whose values do not fit its tokens is a bad sample, and loses its labels.

    It stays in its row, so that keeping a field never changes the rows.
    """

    def __init__(self, catalog: Catalog, sources: Mapping[str, Shards], bad_samples: BadSamples) -> None:
        self._sources = {name: shards.source for name, shards in sources.items()}
        self._bad_samples = bad_samples
        self._delimiters = delimiters_of(catalog.spec, catalog.tokenizer)
        names = {name for source in self._sources.values() for name in source.keep}
        self._fields = KeptFields(names, catalog.tokenizer.vocabulary.special_ids)
        for name, shards in sorted(sources.items()):
            if shards.source.keep:
                for path in self._fields.learn(shards.source, f"Source {name!r}", self._sample(shards)):
                    _check_order_is_kept(shards.source, path)
        for source in self._sources.values():
            self._check_declared_are_found(source)

    def _sample(self, shards: Shards) -> list[KeptRecord]:
        """Returns records of many sizes from a few of the indexed units, without the contents of their arrays."""
        units = [shard for shard in shards.examples() if shard.summary.documents]
        units = [units[number] for number in _spread(len(units), MAX_SAMPLED_UNITS)]
        records: list[KeptRecord] = []
        counts: Counter[str] = Counter()
        for shard in units:
            for document in _sampled_documents(shard, SAMPLE_RECORDS // min(len(units), MIN_SAMPLED_UNITS)):
                records.append(self._read(shard, document, None)[0])
                counts.update({path[0] for path, _ in records[-1].leaves()})
            if all(counts[name] >= SAMPLE_RECORDS for name in shards.source.keep):
                break
        return records

    def _check_declared_are_found(self, source: Source) -> None:
        found = [f"{'.'.join(path)}." for path in self._fields.types]
        for name, kind in source.keep_per.items():
            if kind != "document" and not any(each.startswith(f"{name}.") for each in found):
                raise RecipeError(
                    f"Source {source.name!r} has {keep_per((name,), str(kind))}, but its records have no list or "
                    "array by that name. Check the name, or remove it from `keep_per`."
                )

    def _read(self, shard: Shard, document: int, read_payload: Callable[[int], bytes] | None) -> tuple[KeptRecord, int]:
        """Returns a document's record, and the number of the record's first document."""
        arrays = shard.held_arrays()
        documents = _documents_of_record(arrays, document)
        offsets = arrays["offsets"][documents.start : documents.stop + 1]
        tokens = arrays["tokens"][offsets[0] : offsets[-1]]
        kept = shard.kept(arrays, document, read_payload)
        record = KeptRecord(kept, tokens, (offsets - offsets[0]).tolist(), shard.summary, self._delimiters)
        return record, documents.start

    def __call__(self, documents: Documents) -> None:
        if not documents.stages & Stages.ENDS:
            return
        sources = [segment.source for segment in documents.segments if segment.shard.summary.kept]
        with documents.timesheet.timing(Activity.KEEP, sources):
            self._add_fields(documents)

    def _add_fields(self, documents: Documents) -> None:
        records: dict[tuple[str, int, int], tuple[KeptRecord, int]] = {}
        segments = []
        for position, segment in enumerate(documents.segments):
            name, shard, document, start, length = segment
            record, first_document = None, document
            is_blank = position in documents.blanked
            if shard.summary.kept:
                key = name, shard.number, record_of(shard.held_arrays(), document)
                if is_blank:  # its arrays have not been fetched
                    record, first_document = self._read(shard, document, None)
                elif key in records:
                    record, first_document = records[key]
                else:
                    read_payload = partial(_read_payload, documents, segment)
                    record, first_document = records[key] = self._read(shard, document, read_payload)
            place = start, length, documents.flags[position], documents.table.first_slot(position)
            segments.append(KeptSegment(self._sources[name], record, document - first_document, *place, is_blank))

        fields, masks, faults = self._fields.assemble(segments, documents.compact.slots)
        documents.compact.extras.update(fields=fields, field_masks=masks)
        for position, cause in faults.items():
            segment = documents.segments[position]
            sample = segment.shard.key(segment.shard.held_arrays(), segment.document)
            self._bad_samples.add(segment, sample, cause, documents.readers)
            documents.mask_loss(position)


def _check_order_is_kept(source: Source, path: Path) -> None:
    """Raises if the source rearranges its tokens. What a model has computed for them would then be of another text."""
    key = "fim" if source.fim and source.fim.rate else "reverse_complement" if source.reverse_complement else None
    if key:
        raise RecipeError(
            f"Source {source.name!r}: the `keep` field {'.'.join(path)!r} has a value for each token in its stored "
            f"order, which `{key}` changes. Remove `{key}`, or write {keep_per(path, 'document')} to get each "
            "record's values as they are stored."
        )


def _spread(count: int, wanted: int) -> list[int]:
    """Returns at most `wanted` numbers below `count`, which are evenly spaced and include both ends."""
    return np.linspace(0, count - 1, min(count, wanted)).round().astype(int).tolist()


def _sampled_documents(shard: Shard, wanted: int) -> list[int]:
    """Returns one document of each of some records. They span the sizes of the fields, so a rare field is met too."""
    arrays = shard.held_arrays()
    is_used = np.diff(arrays["offsets"]) > 0
    matching = shard.matching(arrays)
    documents = np.flatnonzero(is_used if matching is None else is_used & matching)
    records, firsts = np.unique(arrays["records"][documents] if "records" in arrays else documents, return_index=True)
    by_size = np.argsort(np.diff(arrays["kept_ends"], prepend=0)[records], kind="stable")
    return documents[firsts[by_size[_spread(len(records), wanted)]]].tolist()


def _documents_of_record(arrays: Sections, document: int) -> range:
    """Returns the documents that are of the same record as this one."""
    if "records" not in arrays:
        return range(document, document + 1)
    records = arrays["records"]
    return range(records.searchsorted(records[document]), records.searchsorted(records[document], "right"))


def _read_payload(documents: Documents, segment: Segment, number: int) -> bytes:
    arrays = segment.shard.held_arrays()
    location = source_of(segment, arrays, number, "payloads")
    if isinstance(location, Range):
        return documents.fetched(location)
    return segment.shard.read_bytes(arrays, number, "payloads")
