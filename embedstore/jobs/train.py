"""Implements `train`, which makes a small CLIP model from images and captions."""

from embedstore.errors import EmbedstoreError
from embedstore.formats.store.reader import Progress
from embedstore.sources.source import find_sources
from embedstore.storage.locations import Location, absolute, scheme_of
from embedstore.tables.in_memory import TableInput, as_file
from embedstore.training.captions import read_captions
from embedstore.training.run import Options, TrainingSummary, run_training


def train(
    images: Location,
    *,
    captions: TableInput,
    out: Location,
    epochs: int = 20,
    freeze_backbones: bool = False,
    seed: int = 0,
    image_backbone: Location = "resnet50.a1_in1k",
    text_backbone: Location = "distilbert/distilbert-base-uncased",
    batch_size: int | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> TrainingSummary:
    """Trains an image-text model, and writes its best epoch to the folder `out`. The same call resumes a run.

    `progress(done, total)` counts frozen features while they are computed, and then each epoch's batches.
    """
    captions = as_file(captions)
    if epochs < 1 or seed < 0 or (batch_size is not None and batch_size < 2):
        raise EmbedstoreError("Expected 1 or more epochs, a seed of 0 or more, and batches of 2 or more.")
    folder = absolute(out)
    if scheme_of(folder):
        raise EmbedstoreError(f"A model is a local folder, and {out} is not one.")

    options = Options(
        epochs=epochs,
        seed=seed,
        batch_size=batch_size,
        freeze_backbones=freeze_backbones,
        backbones=[str(image_backbone), str(text_backbone)],
    )
    sources = find_sources([images])
    named_captions = read_captions(absolute(captions))
    return run_training(sources, named_captions, folder, options, device, progress)
