"""Counts the images that are left without an answer, with ImageNet's classes as a flat list and in WordNet's tree.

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

# A class with more leaves than this, such as "artifact", would be no useful answer.
MAX_LEAVES = 200

# The share of the answers that must be right.
MIN_PRECISION = 0.95

# The length of a WordNet id, such as n01440764.
ID_LENGTH = 9


class WordNet:
    """Holds the name and the parent of each noun in data.noun, by its id. The parent of a root is empty."""

    def __init__(self, file: Path) -> None:
        self.names: dict[str, str] = {}
        self.parents: dict[str, str] = {}
        for line in file.read_text().splitlines():
            if line.startswith(" "):  # the licence
                continue
            fields = line.split()
            synset = f"n{fields[0]}"
            self.names[synset] = fields[4]
            self.parents[synset] = ""
            if "@" in fields:  # which comes before the number of a broader noun
                self.parents[synset] = "n" + fields[fields.index("@") + 1]

    def lineage(self, synset: str) -> list[str]:
        """Returns a noun and all its ancestors."""
        synsets = []
        while synset:
            synsets.append(synset)
            synset = self.parents[synset]
        return synsets


def write_classes(wordnet: WordNet, leaves: set[str], file: Path) -> None:
    """Writes a table of the leaves, and of those ancestors that are narrow enough to be useful."""
    leaf_counts = Counter()
    for leaf in leaves:
        leaf_counts.update(wordnet.lineage(leaf))
    classes = {synset for synset, count in leaf_counts.items() if count <= MAX_LEAVES}

    with file.open("w") as stream:
        writer = csv.writer(stream)
        writer.writerow(["id", "name", "parent"])
        for synset in sorted(classes):
            name = folder_words(synset) if synset in leaves else wordnet.names[synset]
            parent = wordnet.parents[synset]
            writer.writerow([synset, name, parent if parent in classes else ""])


def precision(answers: list[str | None], truth: list[str], wordnet: WordNet) -> float:
    """Returns the share of the answers that name the true class or an ancestor of it. None is not an answer."""
    is_right = [answer in wordnet.lineage(leaf) for answer, leaf in zip(answers, truth, strict=True) if answer]
    return np.mean(is_right) if is_right else 0


def main(images: Path, wordnet_file: Path, work: Path) -> None:
    """Prints the share of images without an answer, at the lowest threshold that keeps the precision."""
    store = work / "store"
    embedstore.encode_images(images, out=store)
    rows = pq.read_table(store / "embeddings")
    vectors = from_column(rows["embedding"])
    truth = [path[:ID_LENGTH] for path in rows["path"].to_pylist()]

    wordnet = WordNet(wordnet_file)
    write_classes(wordnet, set(truth), work / "classes.csv")
    embedstore.build_prototypes(store=store, classes=work / "classes.csv", templates="single", out=work / "index")
    index = read_index(work / "index")

    percent_unanswered = {}
    falling_thresholds = 1 - np.geomspace(1e-3, 1, 200)
    for threshold in falling_thresholds:
        predictions = Ranker(index, 1, threshold).answers(vectors).to_pylist()
        answers_by_method = {
            "A flat list": [row["prediction"] if row["accepted"] else None for row in predictions],
            "The tree": [row["ancestor"] for row in predictions],
        }
        for method, answers in answers_by_method.items():
            if precision(answers, truth, wordnet) >= MIN_PRECISION:
                percent_unanswered[method] = f"{100 * answers.count(None) / len(answers):.1f}"
    print_table(["At 95% right answers", "Without an answer, %"], percent_unanswered.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("wordnet", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/tree"))
    options = parser.parse_args()
    main(options.images, options.wordnet, options.work)
