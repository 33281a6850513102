import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import column, make_store, put, unit

from embedstore import EmbedstoreError, verify
from embedstore.cli import run
from embedstore.vectors import to_column


def rewritten(change):
    return lambda part: pq.write_table(change(pq.read_table(part)), part)


def with_vectors(value):
    return rewritten(lambda table: table.set_column(4, "embedding", to_column(np.full((4, 64), value, np.float32))))


def with_footer(**fields):
    changes = {key.encode(): value for key, value in fields.items()}
    return rewritten(lambda table: table.replace_schema_metadata(table.schema.metadata | changes))


def flip_a_bit(part):
    data = bytearray(part.read_bytes())
    data[pq.read_metadata(part).row_group(0).column(4).data_page_offset + 500] ^= 1
    put(part, bytes(data))


FAULTS = {
    "magic bytes": lambda part: put(part, part.read_bytes()[:-20]),
    "checksum": flip_a_bit,
    "twice": lambda part: shutil.copy(part.with_name("part-000000.parquet"), part),
    "of the model": with_footer(space_id="another"),
    "unit length": with_vectors(1),
    "not finite": with_vectors(np.nan),
    "columns": rewritten(lambda table: table.drop_columns("width")),
}


@pytest.fixture
def part(small_parts, store):
    make_store(store, unit(np.random.default_rng(0).normal(size=(12, 64))))
    return store / "embeddings/part-000002.parquet"


@pytest.mark.parametrize("fault", FAULTS)
def test_the_part_at_fault_is_named_and_dropped(fault, part, store):
    assert (verify(store).images, verify(store).faults) == (12, {})
    FAULTS[fault](part)
    damaged = part.read_bytes()
    assert list(faults := verify(store).faults) == [str(part)]
    assert fault in faults[str(part)]
    assert (run(["verify", str(store)]), run(["verify", str(store), "--drop"]), run(["verify", str(store)])) == (
        1,
        0,
        0,
    )
    assert len(column(store, "uri")) == 8
    assert [copy.read_bytes() for copy in (store / "dropped").iterdir()] == [damaged]


def test_a_newer_part_is_never_dropped(part, store):
    with_footer(format_version="2")(part)
    with pytest.raises(EmbedstoreError, match="Upgrade"):
        verify(store, drop=True)
    assert len(column(store, "uri")) == 12


def test_the_next_run_fills_the_hole(photos, encode, store):
    encode(photos)
    put(store / "embeddings/part-000000.parquet", "rot")
    with pytest.raises(EmbedstoreError, match="embedstore verify"):
        encode(photos)
    verify(store, drop=True)
    assert encode(photos, model=None) == {"encoded": 3}
