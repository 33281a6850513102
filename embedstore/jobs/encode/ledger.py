"""Everything that the run has learnt and not yet published, and how it becomes changes to parts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.jobs.encode.catalog import Catalog
from embedstore.jobs.encode.moves import claim_left_row, file_exists, has_left
from embedstore.jobs.encode.plan import Plan
from embedstore.store.hash_index import NOTHING, HashIndex, digest_keys
from embedstore.store.rows import FAST, Row, to_rows, to_table
from embedstore.store.writer import PART_ROWS, Writer
from embedstore.vectors import Indices
from embedstore.workers.messages import Encoded, Failed, Outcome, Seen, Task

PENDING_BYTES = 256 << 20
FROM_THE_BYTES = ("embedding", "width", "height", "encoder")


class Ledger:
    def __init__(self, writer: Writer, *, fast: bool) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: dict[str, tuple[str, str]] = {}  # of this run: uri -> path, error
        self._writer = writer
        self._fast = fast
        self._published_failures = writer.read_failures()
        self._old_failures = dict(self._published_failures)
        self._ready: list[tuple[Task, Row]] = []
        self._copies: list[tuple[Task, Row]] = []  # rows that still lack what comes FROM_THE_BYTES
        self._unmatched: list[tuple[Task, Row]] = []  # copies whose original has not turned up
        self._edits: dict[int, dict[str, Row | None]] = defaultdict(dict)
        self._held_bytes = 0

    @property
    def is_full(self) -> bool:
        rows, edits = len(self._ready) + len(self._copies), sum(map(len, self._edits.values()))
        return (rows and rows >= self._writer.room) or edits >= 4 * PART_ROWS or self._held_bytes >= PENDING_BYTES

    def note_plan(self, plan: Plan) -> None:
        self.counts["unchanged"] += plan.unchanged
        for part, uri, edit in plan.edits:
            self._edits[part][uri] = edit
            self.counts["relabelled"] += "label" in edit
        self.failures |= {failure.uri: (failure.path, failure.error) for failure in plan.failures}

    def note_outcome(self, task: Task, outcome: Outcome) -> None:
        item = task.item
        if isinstance(outcome, Failed):
            self.failures[item.uri] = item.path, outcome.error
            if outcome.was_read and task.part is not None:
                self._edits[task.part][item.uri] = None
            return
        self._old_failures.pop(item.uri, None)
        row: Row = {"uri": item.uri, "source": item.source, "path": item.path, "version": item.version}
        row["size"], row["content_hash"] = outcome.size, outcome.content_hash
        if item.label:
            row["label"] = item.label
        if isinstance(outcome, Seen):
            self._copies.append((task, row))
            self._held_bytes += len(item.data or b"")
        else:
            self._ready.append((_without_data(task), row | _from_the_bytes(outcome)))
            self.counts["encoded"] += 1

    def reusable_contents(self) -> Indices:
        """For the workers: the keys of the bytes that need no encoding."""
        return self._contents[1]

    def checkpoint(self) -> None:
        """Publish all that is ready. The order of the writes does not matter: each leaves a valid store."""
        if self._ready or self._copies or self._unmatched:
            self._place(self._stored_twins())
        for part, edits in self._edits.items():
            self._writer.edit(part, edits)
        self._edits.clear()
        self._held_bytes = 0
        if (failures := self._old_failures | self.failures) != self._published_failures:
            self._writer.write_failures(failures)
            self._published_failures = failures

    def take_unmatched(self) -> list[Task]:
        """Once no worker is busy: the supposed copies whose original failed, or was overwritten, after all."""
        tasks, self._unmatched = [replace(task, force=True) for task, _ in self._unmatched], []
        return tasks

    def forget_failures(self, is_settled: Callable[[Sequence[str]], Sequence[bool]]) -> None:
        """Drop those of earlier runs that this one has looked at again, or would have if they were still there."""
        old = self._old_failures
        self._old_failures = {
            uri: old[uri] for uri, settled in zip(old, is_settled(list(old)), strict=True) if not settled
        }

    def prune(self, sources: Collection[str], catalog: Catalog) -> None:
        for part in catalog.parts_with_unlisted(sources):
            table = self._writer.read(part)
            named = pc.is_in(table["source"], pa.array(sources, pa.string())).to_numpy()
            if (gone := named & ~catalog.was_listed(table["uri"].to_pylist())).any():
                self._writer.replace(part, table.filter(~gone))
                self.counts["pruned"] += int(gone.sum())

    @cached_property
    def _contents(self) -> tuple[HashIndex, Indices]:
        """content -> the parts that hold it, and the contents with a vector good enough for this run."""
        store, index, reusable = self._writer.store, HashIndex(), [NOTHING]
        for part, file in enumerate(store.parts):
            table = store.read(file, ["content_hash", "encoder"])
            keys = digest_keys(table["content_hash"].to_pylist())
            _note_part(index, keys, part)
            reusable.append(keys[self._fast | ~pc.ends_with(table["encoder"], FAST).to_numpy()])
        return index, np.concatenate(reusable)

    def _stored_twins(self) -> dict[str, list[Row]]:
        """By content, the published rows with the same bytes as a pending one, each with its `part`."""
        wanted = list({row["content_hash"] for _, row in (*self._ready, *self._copies, *self._unmatched)})
        twins = defaultdict(list)
        for part in np.unique(self._contents[0].find(digest_keys(wanted))[1]).tolist():
            table = self._writer.read(part)
            for row in to_rows(table.filter(pc.is_in(table["content_hash"], pa.array(wanted)))):
                twins[row["content_hash"]].append(row | {"part": part})
        return twins

    def _place(self, twins: dict[str, list[Row]]) -> None:
        """Each pending row replaces the one of its uri, or the one that it moved away from, or else is appended."""
        new, written = [], defaultdict(list)
        exists = cache(file_exists)  # all the members of a container ask after the same file
        left: dict[tuple[str, str], list[Row]] = {}
        for task, row in self._complete_rows(twins):
            part, uri, key = task.part, row["uri"], (row["content_hash"], row["source"])
            if part is None and key[0] in twins:
                if key not in left:
                    left[key] = [twin for twin in twins[key[0]] if has_left(twin, key[1], exists)]
                left[key] = [twin for twin in left[key] if twin["uri"] not in self._edits.get(twin["part"], ())]
                if origin := claim_left_row(task.item, left[key]):
                    part, uri = origin["part"], origin["uri"]
                    self.counts["moved"] += 1
            if part is None:
                new.append(row)
            else:
                self._edits[part][uri] = row
                written[part].append(row["content_hash"])
        for part, table in self._writer.append(to_table(new, self._writer.schema)):
            written[part] += table["content_hash"].to_pylist()
        for part, contents in written.items():
            _note_part(self._contents[0], digest_keys(contents), part)

    def _complete_rows(self, twins: dict[str, list[Row]]) -> list[tuple[Task, Row]]:
        """The encoded rows, and the copies that an original was found for."""
        rows, copies = self._ready, self._copies + self._unmatched
        self._ready, self._copies, self._unmatched = [], [], []
        if copies:
            stored = (
                twin for each in twins.values() for twin in each if self._fast or not twin["encoder"].endswith(FAST)
            )
            originals = {row["content_hash"]: row for row in (*stored, *(row for _, row in rows))}
            for task, row in copies:
                if original := originals.get(row["content_hash"]):
                    rows.append((task, row | {column: original[column] for column in FROM_THE_BYTES}))
                    self.counts["reused"] += 1
                else:
                    self._unmatched.append((task, row))
        return rows


def _note_part(index: HashIndex, keys: Indices, part: int) -> None:
    distinct = np.unique(keys)
    index.add(distinct, np.full(len(distinct), part))


def _from_the_bytes(encoded: Encoded) -> Row:
    return {
        "embedding": encoded.embedding,
        "width": encoded.width,
        "height": encoded.height,
        "encoder": encoded.encoder,
    }


def _without_data(task: Task) -> Task:
    return replace(task, item=task.item._replace(data=None)) if task.item.data else task
