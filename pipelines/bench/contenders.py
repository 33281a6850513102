"""The programs that `encoding` compares. Each runs in a process of its own, and imports only what it uses.

python -m pipelines.bench.contenders NAME MODEL IMAGES DEVICE OUT
"""

import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from pipelines.bench import runtimes


class Log:
    def __init__(self):
        self.ticks = []  # time, images done
        self.stages = defaultdict(float)

    def tick(self, images):
        self.ticks.append((time.perf_counter(), images + (self.ticks[-1][1] if self.ticks else 0)))

    @contextmanager
    def stage(self, name):
        started = time.perf_counter()
        yield
        self.stages[name] += time.perf_counter() - started


def ours(model, paths, device, log, **options):
    import pyarrow.parquet as pq

    import embedstore
    from embedstore.cli.tuning import tune_process

    def progress(done, _):
        if fresh := done - (log.ticks[-1][1] if log.ticks else 0):
            log.tick(fresh)

    tune_process()
    with tempfile.TemporaryDirectory() as store:
        summary = embedstore.encode_images(
            paths[0].parent, out=store, model=model, device=device, progress=progress, **options
        )
        log.stages |= summary.seconds
        table = pq.read_table(f"{store}/embeddings", columns=["path", "embedding"]).sort_by("path")
    return table["embedding"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def model_alone(model, paths, device, log):
    """Our model, on pixels that are already on the device."""
    import torch

    from embedstore.cli.tuning import tune_process
    from embedstore.images.decode import decode
    from embedstore.models.checkpoint import open_checkpoint
    from embedstore.models.engine import engine_for
    from embedstore.models.image_encoder import ImageEncoder

    tune_process()
    checkpoint, batch = open_checkpoint(model), 8 if device == "cpu" else 256
    encoder = ImageEncoder(checkpoint, engine_for(checkpoint, device, "auto", fast=False))
    pictures = [decode(path.read_bytes(), checkpoint.preprocess).pixels for path in paths[:256]]
    batches, vectors = torch.from_numpy(np.stack(pictures)).to(device).split(batch), []
    if device != "cpu":
        encoder.compile(batches[0])
    for n in range(-(-len(paths) // batch)):
        with log.stage("model"):
            vectors.append(encoder.embed(batches[n % len(batches)]).vectors)
        log.tick(len(vectors[-1]))
    return np.concatenate(vectors)


def plain(model, paths, device, log):
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    processor, network, vectors = (
        AutoImageProcessor.from_pretrained(model),
        AutoModel.from_pretrained(model).to(device),
        [],
    )
    for start in range(0, len(paths), 32):
        with log.stage("decode"):
            inputs = processor(
                [Image.open(path).convert("RGB") for path in paths[start : start + 32]], return_tensors="pt"
            )
        with log.stage("model"), torch.inference_mode():
            vectors.append(network.get_image_features(**inputs.to(device)).pooler_output.cpu())
        log.tick(len(vectors[-1]))
    return torch.cat(vectors).numpy()


def zero_shot_pipeline(model, paths, device, log):
    """With two classes and batches of 32. It encodes the prompts again for every batch, and returns no vectors."""
    from transformers import pipeline

    classifier = pipeline("zero-shot-image-classification", model=model, device=device)
    for start in range(0, len(paths), 32):
        names = [str(path) for path in paths[start : start + 32]]
        log.tick(len(classifier(names, candidate_labels=["cat", "dog"], batch_size=32)))


def _pixels(processor, paths):
    from PIL import Image

    return processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")["pixel_values"]


def tuned(model, paths, device, log):
    """What a careful engineer would write: DataLoader workers, pinned memory, and half precision where it is fast."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    from embedstore.cli.tuning import tune_process

    tune_process()
    on_cpu = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    dtype = on_cpu if device == "cpu" else torch.float16
    network, vectors = AutoModel.from_pretrained(model).vision_model.to(device, dtype), []
    collate = partial(_pixels, AutoImageProcessor.from_pretrained(model))
    options = {"num_workers": os.cpu_count(), "collate_fn": collate, "pin_memory": device != "cpu"}
    for pixels in torch.utils.data.DataLoader(paths, 8 if device == "cpu" else 128, **options):
        with log.stage("model"), torch.inference_mode():
            vectors.append(network(pixels.to(device, dtype, non_blocking=True)).pooler_output.float().cpu())
        log.tick(len(pixels))
    return torch.cat(vectors).numpy()


def clip_retrieval(model, paths, device, log):
    """`clip-retrieval inference`. `model` is the file of `inputs.as_open_clip`, given a token text tower here."""
    os.environ |= {"WANDB_MODE": "disabled", "WANDB_ERROR_REPORTING": "false", "NO_ALBUMENTATIONS_UPDATE": "1"}
    import open_clip
    import pandas
    import torch
    from clip_retrieval.clip_inference.main import main as inference
    from clip_retrieval.clip_inference.mapper import ClipMapper

    def load(network, *_, **__):
        network.visual.trunk.load_state_dict(torch.load(model))

    def timed(mapper, batch, encode=ClipMapper.__call__):
        with log.stage("model"):
            result = encode(mapper, batch)
        log.tick(len(batch["image_tensor"]))
        return result

    config = open_clip.get_model_config("ViT-B-16-SigLIP") | {"text_cfg": {"layers": 1, "width": 64, "heads": 1}}
    preprocess = {"mean": (0.5,) * 3, "std": (0.5,) * 3, "interpolation": "bilinear", "resize_mode": "squash"}
    create = open_clip.create_model_and_transforms
    open_clip.create_model_and_transforms = lambda *a, **k: create(
        *a, **k, **{f"image_{n}": v for n, v in preprocess.items()}
    )
    open_clip.factory.load_checkpoint, ClipMapper.__call__ = load, timed
    with tempfile.TemporaryDirectory() as out:
        Path(out, "bench.json").write_text(json.dumps(config))
        open_clip.add_model_config(Path(out, "bench.json"))
        options = {"batch_size": 32 if device == "cpu" else 256, "num_prepro_workers": os.cpu_count()}
        inference(str(paths[0].parent), out, clip_model=f"open_clip:bench/{model}", enable_text=False, **options)
        order = pandas.read_parquet(f"{out}/metadata")["image_path"].argsort()
        return np.load(f"{out}/img_emb/img_emb_0.npy")[order].astype(np.float32)


# These are given the folder of `runtimes.convert` as their model.
RUNTIMES = {
    "OpenVINO": partial(runtimes.openvino, file="float.xml"),
    "OpenVINO, int8 by NNCF": partial(runtimes.openvino, file="int8.xml"),
    "ONNX Runtime": partial(runtimes.onnx_runtime, file="float.onnx"),
    "ONNX Runtime, int8": partial(runtimes.onnx_runtime, file="int8.onnx"),
}
CONTENDERS = {
    **RUNTIMES,
    "plain loop": plain,
    "zero-shot pipeline": zero_shot_pipeline,
    "clip-retrieval": clip_retrieval,
    "tuned script": tuned,
    "embedstore": ours,
    "embedstore --fast": partial(ours, fast=True),
    "embedstore --compile": partial(ours, compile=True),
    "embedstore --compile --fast": partial(ours, compile=True, fast=True),
    "embedstore --precision float32": partial(ours, precision="float32"),
    "model alone": model_alone,
}

if __name__ == "__main__":
    name, model, images, device, out = sys.argv[1:]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    vectors = CONTENDERS[name](model, sorted(Path(images).iterdir()), device, log := Log())
    np.savez(out, vectors=[] if vectors is None else vectors[:256], ticks=log.ticks, stages=json.dumps(log.stages))
