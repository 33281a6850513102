import re

import duckdb
import pytest
from support import ROOT, put

from embedstore import build_prototypes, classify, sql


def test_each_sql_recipe_gives_the_same_in_plain_duckdb(photos, encode, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(photos / "empty.jpg", b"")
    put(photos / "elks/elk.jpg", 10)
    encode(photos, labels="folders")
    build_prototypes(store=store, class_names=["birds", "foxes", "owls"], templates="bare", out="index")
    classify(store, index="index", out="predictions.parquet")
    views, *queries = re.findall(r"```sql\n(.*?)```", (ROOT / "docs/sql.md").read_text(), re.DOTALL)
    with duckdb.connect() as shell:
        shell.execute(views)
        for query in queries:
            ours = sql(query, store="store", predictions="predictions.parquet").to_pylist()
            assert ours == shell.sql(query).to_arrow_table().to_pylist() != []


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (target := page.parent / file if file else page).exists()
        assert not anchor or re.search(rf"^#+ {anchor.replace('-', '[- ]')}$", target.read_text(), re.I | re.M)
