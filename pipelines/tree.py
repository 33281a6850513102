"""How many images are left without an answer, with ImageNet's classes as a flat list and in WordNet's tree.

IMAGES is a folder of photos whose names start with their class's id. WORDNET is that project's file data.noun.
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import embedstore
from embedstore.classification.ranker import Ranker
from embedstore.formats.index import read_index
from embedstore.prompts.classes import folder_words
from embedstore.vectors import from_column
from pipelines.report import print_table

WIDEST = 200  # leaves. A wider class, such as "artifact", would be no useful answer.


def main(images: Path, wordnet: Path, work: Path) -> None:
    embedstore.encode_images(images, out=work / "store")
    rows = pq.read_table(work / "store/embeddings")
    truth, parents, names = [path[:9] for path in rows["path"].to_pylist()], {}, {}
    for fields in (line.split() for line in wordnet.read_text().splitlines() if not line.startswith(" ")):
        names[f"n{fields[0]}"] = fields[4]
        parents[f"n{fields[0]}"] = f"n{fields[fields.index('@') + 1]}" if "@" in fields else ""

    def line(key: str) -> list[str]:
        return [key, *line(parents[key])] if key else []

    leaves = Counter(each for key in set(truth) for each in line(key))
    kept = sorted(key for key, count in leaves.items() if count <= WIDEST)
    with (work / "classes.csv").open("w") as file:
        table = ((x, folder_words(x) if x in truth else names[x], parents[x] * (parents[x] in kept)) for x in kept)
        csv.writer(file).writerows([("id", "name", "parent"), *table])
    embedstore.build_prototypes(
        store=work / "store", classes=work / "classes.csv", templates="single", out=work / "index"
    )
    index, best = read_index(work / "index"), {}
    for threshold in 1 - np.geomspace(1e-3, 1, 200):
        answers = Ranker(index, 1, threshold).answers(from_column(rows["embedding"])).to_pylist()
        flat = [row["prediction"] if row["accepted"] else None for row in answers]
        for name, given in (("A flat list", flat), ("The tree", [row["ancestor"] for row in answers])):
            if np.mean([x in line(key) for x, key in zip(given, truth, strict=True) if x] or [0]) >= 0.95:
                best[name] = f"{100 * given.count(None) / len(given):.1f}"
    print_table(["At 95% right answers", "Without an answer, %"], map(list, best.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("wordnet", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/tree"))
    main(**vars(parser.parse_args()))
