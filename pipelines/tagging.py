"""Measures `tag` and `search --all` on COCO_Tiny. Their constants were chosen on other photos, those of coco128."""

import argparse
import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import embedstore
from pipelines.report import one_decimal, print_table

METRICS = ("map", "micro_f1", "precision", "recall")


@dataclass
class TagCounts:
    """Adds up predicted and true tags over many photos."""

    correct: int = 0
    predicted: int = 0
    true: int = 0
    empty_photos: int = 0  # those that show none of the classes
    false_alarms: int = 0  # the empty photos that got a tag

    def add(self, predicted_tags: set[str], true_tags: set[str]) -> None:
        self.correct += len(predicted_tags & true_tags)
        self.predicted += len(predicted_tags)
        self.true += len(true_tags)
        if not true_tags:
            self.empty_photos += 1
            if predicted_tags:
                self.false_alarms += 1

    def percentages(self) -> list[float]:
        """Returns micro F1, precision, recall and the rate of false alarms."""
        f1 = 2 * self.correct / (self.predicted + self.true)
        precision = self.correct / self.predicted
        recall = self.correct / self.true
        false_alarm_rate = self.false_alarms / self.empty_photos
        return [100 * share for share in (f1, precision, recall, false_alarm_rate)]


def read_annotations(coco: Path) -> tuple[list[str], dict[str, set[str]]]:
    """Returns the names of COCO's classes, and the classes that each photo shows."""
    splits = [json.loads(file.read_text()) for file in sorted(coco.glob("annotations/instances_*.json"))]
    class_names = {category["id"]: category["name"] for category in splits[0]["categories"]}
    true_tags = {}
    for split in splits:
        for image in split["images"]:
            objects = [annotation for annotation in split["annotations"] if annotation["image_id"] == image["id"]]
            true_tags[image["file_name"]] = {class_names[annotation["category_id"]] for annotation in objects}
    return list(class_names.values()), true_tags


class Experiment:
    """Tags the photos of one store in several ways, and scores the tags against COCO's annotations."""

    def __init__(self, coco: Path, work: Path) -> None:
        self.annotations = coco / "annotations"
        self.work = work
        self.store = work / "store"
        self.index = work / "index"
        self.tags_file = work / "tags.parquet"
        self.classes, self.true_tags = read_annotations(coco)
        self.random = np.random.default_rng(0)

    def measure_all_classes(self) -> None:
        """Prints the scores with all 80 classes at once, and what fitting on 40 labelled photos changes."""
        self._tag(self.classes)
        [zero_shot] = self._evaluate(self.tags_file)

        label_file = self.work / "truth.jsonl"
        fitted_file = self.work / "fitted.parquet"
        trials = []
        for _ in range(10):
            labelled_paths = self.random.choice(list(self.true_tags), 40, replace=False)
            records = [{"path": path, "tags": list(self.true_tags[path])} for path in labelled_paths]
            label_file.write_text("".join(json.dumps(record) + "\n" for record in records))
            embedstore.tag(self.store, index=self.index, out=fitted_file, top_k=80, labels=label_file)
            trials.append(self._evaluate([self.tags_file, fitted_file]))
        unfitted, fitted = np.mean(trials, axis=0)

        rows = [
            ["80 classes", *one_decimal(zero_shot)],
            ["The other 120 photos", *one_decimal(unfitted)],
            ["fitted on 40", *one_decimal(fitted)],
        ]
        print_table(["", "mAP", "Micro F1", "Precision", "Recall"], rows)

    def measure_few_classes(self) -> None:
        """Prints the scores when the classes are asked for one at a time by `search --all`, and three at a time."""
        paths = pq.read_table(self.tags_file)["path"].to_pylist()
        rows = []
        for size in (1, 3):
            counts = TagCounts()
            group_count = math.ceil(len(self.classes) / size)
            for group in np.array_split(self.random.permutation(self.classes), group_count):
                classes = group.tolist()
                tags_by_path = self._tags_by_search(classes[0], paths) if size == 1 else self._tags_by_tagging(classes)
                for path, tags in tags_by_path.items():
                    counts.add(set(tags), self.true_tags[path] & set(classes))
            title = "search --all" if size == 1 else size
            rows.append([title, *one_decimal(counts.percentages())])
        header = ["Classes at a time", "Micro F1", "Precision", "Recall", "Tagged, of the photos that show none"]
        print_table(header, rows)

    def _tag(self, classes: list[str]) -> None:
        embedstore.build_prototypes(store=self.store, classes=classes, templates="openai-7", out=self.index)
        embedstore.tag(self.store, index=self.index, out=self.tags_file, top_k=len(classes))

    def _evaluate(self, files: Path | list[Path]) -> np.ndarray:
        """Returns percentages as [files, METRICS]."""
        overall = embedstore.evaluate(files, labels=self.annotations).overall
        return 100 * np.array([overall[metric] for metric in METRICS]).T

    def _tags_by_search(self, class_name: str, paths: list[str]) -> dict[str, list[str]]:
        matches = embedstore.search(self.store, class_name, all=True)["path"].to_pylist()
        return {path: [class_name] if path in matches else [] for path in paths}

    def _tags_by_tagging(self, classes: list[str]) -> dict[str, list[str]]:
        self._tag(classes)
        rows = pq.read_table(self.tags_file, columns=["path", "tags"]).to_pylist()
        return {row["path"]: row["tags"] for row in rows}


def measure(coco: Path, work: Path, regions: bool) -> None:
    """Encodes the photos with or without regions, and prints the cost and both tables."""
    store = work / "store"
    summary = embedstore.encode_images([coco / "train2017", coco / "val2017"], out=store, regions=regions)
    megabytes = sum(file.stat().st_size for file in store.rglob("*.parquet")) / 1e6
    print(f"\n{'With' if regions else 'Without'} regions: {summary.seconds}, {megabytes:.2f} MB")

    experiment = Experiment(coco, work)
    experiment.measure_all_classes()
    experiment.measure_few_classes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("coco", metavar="COCO_TINY", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/tagging"))
    options = parser.parse_args()
    measure(options.coco, options.work / "whole", regions=False)
    measure(options.coco, options.work / "regions", regions=True)


if __name__ == "__main__":
    main()
