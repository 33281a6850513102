"""What refine and calibrate gain and lose. DATA is as for `pipelines.accuracy`."""

import argparse
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import embedstore
from pipelines.accuracy import imagenet_classes
from pipelines.report import machine, print_table


@dataclass(frozen=True)
class Case:
    store: Path
    index: Path

    @classmethod
    def build(cls, store: Path, name: str, **options: object) -> "Case":
        embedstore.build_prototypes(store=store, out=store.with_name(name), **options)
        return cls(store, store.with_name(name))

    @property
    def rows(self) -> pa.Table:
        return embedstore.sql("SELECT path, label FROM embeddings ORDER BY path", store=self.store)

    def only(self, keep: np.ndarray) -> "Case":
        """A store of some of the rows, made with no encoding: a copy of the one part, filtered."""
        shutil.rmtree(subset := self.store.with_name("subset"), ignore_errors=True)
        (part,) = shutil.copytree(self.store, subset).glob("embeddings/*.parquet")
        pq.write_table(pq.read_table(part).sort_by("path").filter(keep), part)
        return replace(self, store=subset)

    def after(self, job, rows: np.ndarray | None = None, **options: object) -> tuple[dict, dict]:
        """The overall figures before and after the job, both on the rows whose labels it was not given."""
        new, labels = self.store.with_name("new-index"), self.store.with_name("labels.parquet")
        if rows is not None:
            pq.write_table(self.rows.take(rows), labels)
        job(self.store, index=self.index, out=new, labels=None if rows is None else labels, **options)
        files = [self.store.with_name(f"{name}.parquet") for name in ("before", "after")]
        for index, file in zip((self.index, new), files, strict=True):
            embedstore.classify(self.store, index=index, out=file)
        return tuple(embedstore.evaluate(files).overall.to_pylist())


def summary(title: str, runs: list[tuple[dict, dict]]) -> list[str]:
    before, after = 100 * np.array([[row["top1"] for row in run] for run in runs]).T
    gains = after - before
    spread = f" ({gains.min():+.1f} to {gains.max():+.1f})" if len(runs) > 1 else ""
    return [title, f"{before.mean():.1f}", f"{after.mean():.1f}", f"{gains.mean():+.1f}{spread}"]


def without_labels(cases: dict[str, Case]) -> None:
    rows = [summary(title, [case.after(embedstore.refine)]) for title, case in cases.items()]
    satellite, random = next(iter(cases.values())), np.random.default_rng(1)
    classes = np.unique(satellite.rows["label"].to_pylist(), return_inverse=True)[1]
    subsets = {
        "three classes of ten present, 20 draws": [
            np.isin(classes, random.choice(10, 3, replace=False)) for _ in range(20)
        ],
        "each class 0.7 of the size of the last, 10 draws": [
            random.random(len(classes)) < (0.7 ** random.permutation(10))[classes] for _ in range(10)
        ],
    }
    for title, masks in subsets.items():
        rows.append(
            summary(f"eurosat-1000, {title}", [satellite.only(mask).after(embedstore.refine) for mask in masks])
        )
    print_table(["No labels", "Before", "After", "Gain"], rows)


def with_labels(cases: dict[str, Case]) -> None:
    def draw(case: Case, shots: int, seed: int) -> np.ndarray:
        labels, random = np.array(case.rows["label"].to_pylist()), np.random.default_rng(100 + seed)
        return np.concatenate(
            [random.choice(np.flatnonzero(labels == each), shots, False) for each in np.unique(labels)]
        )

    rows = [
        summary(f"{title}; {shots}", [case.after(embedstore.refine, draw(case, shots, seed)) for seed in range(5)])
        for title, case in cases.items()
        for shots in (1, 4, 16)
    ]
    print_table(["Labels a class, five draws", "Before", "After", "Gain"], rows)


def promises(cases: dict[str, tuple[Case, float]], splits: int) -> None:
    rows = []
    for title, (case, precision) in cases.items():
        held_out, count = [], len(case.rows)
        for seed in range(splits):
            try:
                half = np.random.default_rng(seed).permutation(count)[: count // 2]
                held_out.append(case.after(embedstore.calibrate, half, precision=precision)[1])
            except embedstore.EmbedstoreError:
                continue  # it would not promise
        kept = sum((row["accepted_accuracy"] or 0) >= precision for row in held_out)
        coverage = f"{100 * np.mean([row['coverage'] for row in held_out]):.0f}%" if held_out else ""
        rows.append([title, precision, len(held_out), kept, coverage])
    print_table([f"{splits} splits in half", "Precision", "Promised", "Kept", "Mean coverage"], rows)


def main(data: Path, work: Path, splits: int) -> None:
    print(machine())
    eurosat, imagenette = (work / f"{name}-default" for name in ("eurosat-1000", "imagenette-500"))
    for store in (eurosat, imagenette):
        embedstore.encode_images(data / store.name.removesuffix("-default"), out=store, labels="folders")
    names = data / "eurosat-1000.classes.csv"
    cases = {
        "eurosat-1000, satellite templates": Case.build(
            eurosat, "a", classes=names, templates=data / "eurosat.templates.txt"
        ),
        "eurosat-1000, folder names, openai-80": Case.build(eurosat, "b"),
        "imagenette-500, 10 classes": Case.build(imagenette, "c", classes=data / "imagenette-500.classes.csv"),
        "imagenette-500, 1,000 classes": Case.build(
            imagenette, "d", classes=imagenet_classes(work), templates="single"
        ),
    }
    without_labels(cases)
    with_labels(cases)
    satellite, _, ten, thousand = cases.values()
    embedstore.refine(eurosat, index=satellite.index, out=work / "e")
    promised = {
        "imagenette-500, 1,000 classes": (thousand, 0.9),
        "imagenette-500, 1,000 classes, stricter": (thousand, 0.95),
        "imagenette-500, 10 classes": (ten, 0.95),
        "eurosat-1000, satellite templates": (satellite, 0.6),
        "eurosat-1000, refined without labels": (Case(eurosat, work / "e"), 0.7),
    }
    promises(promised, splits)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--splits", type=int, default=100)
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    options = parser.parse_args()
    main(options.data, options.work, options.splits)
