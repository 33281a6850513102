"""Zero-shot accuracy on Imagenette and EuroSAT, and how far the default and --fast paths are from float32.

DATA holds imagenette-500/ and eurosat-1000/ (a folder for each class), a .classes.csv for each, eurosat.templates.txt,
and reference/*.parquet with the `path` and `embedding` that plain float32 transformers gives.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import embedstore
from pipelines.report import machine, print_table

SETS = ("imagenette-500", "eurosat-1000")
PATHS = {"default": {}, "fast": {"fast": True}}


def imagenet_classes(work: Path) -> Path:
    from timm.data import ImageNetInfo

    (file := work / "imagenet.txt").write_text("\n".join(ImageNetInfo().label_names()))
    return file


def top1(store: Path, index: Path) -> float:
    predictions = index.with_suffix(".parquet")
    embedstore.classify(store, index=index, out=predictions)
    return 100 * embedstore.evaluate(predictions).overall["top1"][0].as_py()


def cosines(store: Path, reference: Path) -> np.ndarray:
    ours = embedstore.sql("SELECT embedding FROM embeddings ORDER BY path", store=store)["embedding"].to_pylist()
    return (np.array(ours) * pq.read_table(reference).sort_by("path")["embedding"].to_pylist()).sum(1)


def main(data: Path, work: Path) -> None:
    work.mkdir(parents=True, exist_ok=True)
    print(machine())
    runs = [(name, path, options) for name in SETS for path, options in PATHS.items()]
    fidelity = []
    for name, path, options in [*runs, (SETS[0], "float32", {"precision": "float32"})]:
        embedstore.encode_images(data / name, out=work / f"{name}-{path}", labels="folders", **options)
        found = cosines(work / f"{name}-{path}", data / "reference" / f"{name}.parquet")
        fidelity.append([name, path, f"{found.mean():.6f}", f"{found.min():.6f}"])
    print_table(["Images", "Path", "Mean cosine", "Worst"], fidelity)

    general, satellite = ["single", "openai-7", "openai-80"], data / "eurosat.templates.txt"
    cases = [
        *(("imagenette-500", data / "imagenette-500.classes.csv", templates) for templates in general),
        ("imagenette-500", imagenet_classes(work), "single"),
        ("eurosat-1000", data / "eurosat-1000.classes.csv", satellite),
        *(("eurosat-1000", None, templates) for templates in [*general, satellite]),
    ]
    rows = []
    for name, classes, templates in cases:
        stores = [work / f"{name}-{path}" for path in PATHS]
        embedstore.build_prototypes(store=stores[0], classes=classes, templates=templates, out=work / "index")
        scores = [f"{top1(store, work / 'index'):.1f}" for store in stores]
        rows.append([name, classes.name if classes else "folder names", Path(templates).name, *scores])
    print_table(["Images", "Classes", "Templates", *PATHS], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    options = parser.parse_args()
    main(options.data, options.work)
