"""Measures zero-shot accuracy on Imagenette and EuroSAT, and how far the default and --fast paths are from float32.

DATA holds imagenette-500/ and eurosat-1000/ (a folder for each class), a .classes.csv for each, eurosat.templates.txt,
and reference/*.parquet with the `path` and `embedding` that plain float32 transformers gives.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import embedstore
from pipelines.report import machine, print_table

IMAGENETTE = "imagenette-500"
EUROSAT = "eurosat-1000"

# The options of `encode_images` for each way of running the model.
MODES = {"default": {}, "fast": {"fast": True}}


def write_imagenet_classes(work: Path) -> Path:
    """Writes the ids of ImageNet's 1,000 classes to a file, and returns the file."""
    from timm.data import ImageNetInfo

    file = work / "imagenet.txt"
    file.write_text("\n".join(ImageNetInfo().label_names()))
    return file


def top1_accuracy(store: Path, index: Path) -> float:
    """Classifies a labelled store, and returns the accuracy in percent."""
    predictions = index.with_suffix(".parquet")
    embedstore.classify(store, index=index, out=predictions)
    return 100 * embedstore.evaluate(predictions).overall["top1"][0].as_py()


def cosines_to_reference(store: Path, reference: Path) -> np.ndarray:
    """Returns the cosine between each image's vector in the store and in the reference file."""
    stored_rows = embedstore.sql("SELECT embedding FROM embeddings ORDER BY path", store=store)
    reference_rows = pq.read_table(reference).sort_by("path")
    vectors = np.array(stored_rows["embedding"].to_pylist())
    reference_vectors = np.array(reference_rows["embedding"].to_pylist())
    return (vectors * reference_vectors).sum(axis=1)


def measure_fidelity(data: Path, work: Path) -> None:
    """Encodes each set in each mode, and prints how close the vectors are to the reference."""
    runs = []
    for name in (IMAGENETTE, EUROSAT):
        for mode, options in MODES.items():
            runs.append((name, mode, options))
    runs.append((IMAGENETTE, "float32", {"precision": "float32"}))

    rows = []
    for name, mode, options in runs:
        store = work / f"{name}-{mode}"
        embedstore.encode_images(data / name, out=store, labels="folders", **options)
        cosines = cosines_to_reference(store, data / "reference" / f"{name}.parquet")
        rows.append([name, mode, f"{cosines.mean():.6f}", f"{cosines.min():.6f}"])
    print_table(["Images", "Path", "Mean cosine", "Worst"], rows)


def measure_accuracy(data: Path, work: Path) -> None:
    """Prints the accuracy of several classes and templates, on the stores that `measure_fidelity` made."""
    general_templates = ["single", "openai-7", "openai-80"]
    satellite_templates = data / "eurosat.templates.txt"
    cases = []  # the set, its file of classes, and the templates
    for templates in general_templates:
        cases.append((IMAGENETTE, data / f"{IMAGENETTE}.classes.csv", templates))
    cases.append((IMAGENETTE, write_imagenet_classes(work), "single"))
    cases.append((EUROSAT, data / f"{EUROSAT}.classes.csv", satellite_templates))
    for templates in [*general_templates, satellite_templates]:
        cases.append((EUROSAT, None, templates))

    index = work / "index"
    rows = []
    for name, classes, templates in cases:
        stores = [work / f"{name}-{mode}" for mode in MODES]
        embedstore.build_prototypes(store=stores[0], classes=classes, templates=templates, out=index)
        scores = [f"{top1_accuracy(store, index):.1f}" for store in stores]
        classes_title = classes.name if classes else "folder names"
        rows.append([name, classes_title, Path(templates).name, *scores])
    print_table(["Images", "Classes", "Templates", *MODES], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    options = parser.parse_args()

    options.work.mkdir(parents=True, exist_ok=True)
    print(machine())
    measure_fidelity(options.data, options.work)
    measure_accuracy(options.data, options.work)


if __name__ == "__main__":
    main()
