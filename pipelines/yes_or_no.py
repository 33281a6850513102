"""Measures `tag --fit-on` for single yes-or-no questions, on the sets of `public_sets`."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw, ImageFilter, ImageFont

import embedstore
from pipelines.public_sets import load, make_parser
from pipelines.report import one_decimal, print_table

LABELS = 20
DRAWS = 10

FAULTS = ("blurry", "watermark", "upside down")
FAULT_SHARE = 0.25  # of the photos get each fault, whatever others they have
PHOTOS_PER_SET = 150
SIDE = 320  # in pixels, at most

BORDER = 3  # pixels of a photo that is shrunk to 64, which stand for its background
PLAIN_TOLERANCE = 16  # levels by which a pixel of a plain background may differ from the median,
PLAIN_SHARE = 0.8  # and the share of the border that must be so

# A set, the class that is asked for, and the folders whose images show it.
FOLDER_QUESTIONS = [
    ("brain-mri", "brain tumour", ("glioma", "meningioma", "pituitary tumour")),
    ("eurosat", "highway", ("Highway",)),
    ("trashnet", "glass", ("glass",)),
]


@dataclass(frozen=True)
class Question:
    """A class, and whether each image of a store shows it."""

    name: str
    store: Path
    truth: dict[str, bool]  # by path


def with_fault(photo: Image.Image, fault: str, random: np.random.Generator) -> Image.Image:
    if fault == "blurry":
        return photo.filter(ImageFilter.GaussianBlur(random.uniform(1, 3)))
    if fault == "upside down":
        return photo.rotate(180)
    overlay = Image.new("RGBA", photo.size)
    corner = (random.uniform(0, 0.5) * photo.width, random.uniform(0, 0.85) * photo.height)
    text = f"photo{random.integers(1000)}.example"
    font = ImageFont.load_default(int(random.integers(14, 28)))
    ImageDraw.Draw(overlay).text(corner, text, (255, 255, 255, 170), font, stroke_width=1, stroke_fill=(0, 0, 0, 90))
    return Image.alpha_composite(photo.convert("RGBA"), overlay).convert("RGB")


def faulty_photos(data: Path, work: Path, names: tuple[str, ...]) -> Path:
    """Returns a store of photos from these sets, some of which were given faults. A file's name lists its faults."""
    folder = work / "-".join(["faulty", *names])
    if (folder / "store").exists():
        return folder / "store"
    (folder / "images").mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for name in names:
        files = sorted((data / name).glob("*/[!.]*"))
        for number in random.choice(len(files), PHOTOS_PER_SET, replace=False):
            photo = Image.open(files[number]).convert("RGB")
            photo.thumbnail((SIDE, SIDE))
            faults = [fault for fault in FAULTS if random.random() < FAULT_SHARE]
            for fault in reversed(faults):
                photo = with_fault(photo, fault, random)
            photo.save(folder / "images" / f"{name} {number} {' '.join(faults)}.jpg", quality=90)
    embedstore.encode_images(folder / "images", out=folder / "store")
    return folder / "store"


def has_plain_background(file: Path) -> bool:
    """Returns whether most of a photo's border has one colour."""
    pixels = np.asarray(Image.open(file).convert("RGB").resize((64, 64)), float)
    is_border = np.pad(np.zeros((64 - 2 * BORDER,) * 2, bool), BORDER, constant_values=True)
    border = pixels[is_border]
    is_alike = np.abs(border - np.median(border, axis=0)).max(1) <= PLAIN_TOLERANCE
    return bool(is_alike.mean() >= PLAIN_SHARE)


def paths_in(store: Path) -> list[str]:
    return sorted(embedstore.Store(store).to_arrow()["path"].to_pylist())


def questions(data: Path, work: Path) -> Iterator[Question]:
    """Yields the questions. The method's constants were chosen on none of their images."""
    store = faulty_photos(data, work, ("caltech101", "dogs"))
    for fault in FAULTS:
        yield Question(fault, store, {path: fault in path for path in paths_in(store)})

    load(data, work, "caltech101")
    store = work / "caltech101" / "store"
    truth = {path: has_plain_background(work / "caltech101" / "images" / path) for path in paths_in(store)}
    yield Question("plain background", store, truth)

    for set_name, name, folders in FOLDER_QUESTIONS:
        load(data, work, set_name)
        store = work / set_name / "store"
        yield Question(name, store, {path: path.split("/")[0] in folders for path in paths_in(store)})


def error_rate(question: Question, index: Path, labelled_paths: list[str]) -> float:
    """Returns the percentage of the other images that are answered wrongly, after fitting on these."""
    labels = None
    if labelled_paths:
        answers = ["yes" if question.truth[path] else "no" for path in labelled_paths]
        labels = pa.table({"path": labelled_paths, question.name: answers})
    rows = embedstore.Store(question.store).tag(index, labels=labels).to_pylist()
    is_wrong = [bool(row["tags"]) != question.truth[row["path"]] for row in rows if not row["used_for_fit"]]
    return 100 * float(np.mean(is_wrong))


def measure(question: Question, index: Path) -> list[float]:
    """Returns the share of yes, and the errors by the name alone, with random labels, and with ten of each answer."""
    embedstore.build_prototypes(store=question.store, classes=[question.name], out=index)
    yes_paths = [path for path, is_yes in question.truth.items() if is_yes]
    no_paths = [path for path, is_yes in question.truth.items() if not is_yes]

    random = np.random.default_rng(0)
    errors = []
    for _ in range(DRAWS):
        random_paths = random.choice(list(question.truth), LABELS, replace=False).tolist()
        picked_paths = random.choice(yes_paths, LABELS // 2, replace=False).tolist()
        picked_paths += random.choice(no_paths, LABELS // 2, replace=False).tolist()
        errors.append([error_rate(question, index, paths) for paths in (random_paths, picked_paths)])
    yes_share = 100 * len(yes_paths) / len(question.truth)
    return [yes_share, error_rate(question, index, []), *np.mean(errors, axis=0)]


def main() -> None:
    options = make_parser(__doc__).parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for question in questions(options.data, options.work):
            results[question.name] = measure(question, Path(folder, "index"))
    results["Mean"] = np.mean(list(results.values()), axis=0)
    rows = [[name, *one_decimal(values)] for name, values in results.items()]
    print_table(["Question", "Yes", "The name alone", "20 random labels", "Ten of each answer"], rows)


if __name__ == "__main__":
    main()
