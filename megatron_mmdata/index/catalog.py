"""Opens sources: finds their shards and their index files."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from ..encode.encoder import Encoder
from ..encode.modalities import load_modalities
from ..recipe.sections import Source
from ..recipe.specs import IndexSpec
from ..tokenize.load import load_tokenizer
from .build import build_missing
from .checks import check_shards, report_contents
from .helper import start_helper
from .location import index_folders, writable_folder
from .majors import check_one_major
from .scan import list_source, look_up_all
from .shards import FileShards, Shards, index_now, indexed, missing
from .synthetic import is_synthetic, synthetic_shard
from .task import Task


class Catalog:
    def __init__(self, spec: IndexSpec) -> None:
        self.tokenizer = load_tokenizer(spec)
        self.modalities = load_modalities(spec, self.tokenizer)
        adds_bos = any(each.processing and each.processing.adds_bos for each in self.modalities)
        self.spec = spec = replace(spec, processor_adds_bos=adds_bos)
        self.contents = functools.cache(functools.partial(list_source, spec))
        """Of a source."""

    def encoder(self, source: Source) -> Encoder:
        return Encoder(self.spec, source, self.tokenizer, self.modalities)

    def find(self, source: Source, split: str | None) -> Shards:
        """It indexes nothing."""
        if not is_synthetic(source):
            return FileShards(self.contents(source), self.encoder(source), split)
        shard = synthetic_shard(self.spec, source, self.tokenizer, self.modalities)
        shards = Shards(source, [shard], [shard.name], [1])
        shards.folders = index_folders(self.spec, [])
        return shards

    def check(self, shards: Shards, split: str | None) -> None:
        """Those that are known now, and from now on each that is indexed."""
        source = shards.source
        # The splits share their files, and a job hears of them once.
        if reports := isinstance(shards, FileShards) and (split in (None, "train") or bool(source.split)):
            report_contents(source.name, self.contents(source), shards.known())
        check = functools.partial(check_shards, tokenizer=self.tokenizer, max_bad=self.spec.max_bad, reports=reports)
        check(shards, [])
        shards.checks.append(check)

    def open(self, sources: Sequence[Source]) -> dict[str, Shards]:
        """The shards of all splits, by source. It indexes everything, however long that takes, and checks it all."""
        opened = {source.name: self.find(source, None) for source in sources}
        index_now([(shards, range(len(shards))) for shards in opened.values()], budgeted=False)
        for shards in opened.values():
            self.check(shards, None)
        return opened

    def build_part(self, sources: Sequence[Source], number: int, count: int) -> None:
        """Builds one of `count` shares of the index, and waits for no other. Shares go by the place among all shards,
        so they do not depend on what the others have done by now."""
        places, tasks = itertools.count(), []
        for source in itertools.filterfalse(is_synthetic, sources):
            encoder, shards = self.encoder(source), self.contents(source).shards
            folders = index_folders(self.spec, [shard.path for shard in shards])
            used = [shard for shard in shards if not source.split or shard.split in (None, source.split)]
            share = [shard for shard in used if next(places) % count == number]
            entries = look_up_all(share, folders, encoder, None)
            check_one_major(source.name, self.tokenizer, indexed(entries), missing(entries))
            tasks += [Task(entry, folders, writable_folder(folders), encoder) for entry in entries if not entry.summary]
        build_missing(tasks, start_helper, budgeted=False)
