"""Defines the programs that `encoding` compares. Each runs in a process of its own, and imports only what it uses.

python -m pipelines.bench.contenders NAME MODEL IMAGES DEVICE OUT

Each is a function of `(model, paths, device, log)`. It reports its progress to `log`, and returns the images' vectors.
"""

import json
import math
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
    """Records when each batch was finished, and the time spent in each stage."""

    def __init__(self):
        self.images_done = 0
        self.ticks = []  # (time, images done by then)
        self.stages = defaultdict(float)  # seconds

    def tick(self, images):
        """Records that so many more images are done."""
        self.images_done += images
        self.ticks.append((time.perf_counter(), self.images_done))

    @contextmanager
    def stage(self, name):
        started = time.perf_counter()
        yield
        self.stages[name] += time.perf_counter() - started


def whole_job(model, paths, device, log, **options):
    """Runs `embedstore.encode_images` on the folder of the images."""
    import pyarrow.parquet as pq

    import embedstore
    from embedstore.cli.tuning import tune_process

    def progress(done, _total):
        if done != log.images_done:
            log.tick(done - log.images_done)

    tune_process()
    with tempfile.TemporaryDirectory() as store:
        summary = embedstore.encode_images(
            paths[0].parent, out=store, model=model, device=device, progress=progress, **options
        )
        log.stages.update(summary.seconds)
        table = pq.read_table(f"{store}/embeddings", columns=["path", "embedding"]).sort_by("path")
    values = table["embedding"].combine_chunks().flatten().to_numpy()
    return values.reshape(len(table), -1)


def model_alone(model, paths, device, log):
    """Runs embedstore's model on pixels that are already on the device. It repeats the first 256 images."""
    import torch

    from embedstore.cli.tuning import tune_process
    from embedstore.images.decode import decode
    from embedstore.models.checkpoint import open_checkpoint
    from embedstore.models.engine import engine_for
    from embedstore.models.image_encoder import ImageEncoder

    tune_process()
    checkpoint = open_checkpoint(model)
    encoder = ImageEncoder(checkpoint, engine_for(checkpoint, device, "auto", fast=False))
    batch_size = 8 if device == "cpu" else 256
    pictures = [decode(path.read_bytes(), checkpoint.preprocess).pixels for path in paths[:256]]
    batches = torch.from_numpy(np.stack(pictures)).to(device).split(batch_size)
    if device != "cpu":
        encoder.compile(batches[0])

    vectors = []
    for step in range(math.ceil(len(paths) / batch_size)):
        batch = batches[step % len(batches)]
        with log.stage("model"):
            vectors.append(encoder.embed(batch).vectors)
        log.tick(len(batch))
    return np.concatenate(vectors)


def plain_loop(model, paths, device, log):
    """Runs transformers in float32, decoding each batch and then encoding it."""
    import torch
    from PIL import Image
    from transformers import AutoImageProcessor, AutoModel

    processor = AutoImageProcessor.from_pretrained(model)
    network = AutoModel.from_pretrained(model).to(device)
    vectors = []
    for start in range(0, len(paths), 32):
        batch = paths[start : start + 32]
        with log.stage("decode"):
            inputs = processor([Image.open(path).convert("RGB") for path in batch], return_tensors="pt")
        with log.stage("model"), torch.inference_mode():
            output = network.get_image_features(**inputs.to(device)).pooler_output
            vectors.append(output.cpu())
        log.tick(len(batch))
    return torch.cat(vectors).numpy()


def zero_shot_pipeline(model, paths, device, log):
    """Runs transformers' pipeline with two classes. It encodes the prompts for every batch, and returns no vectors."""
    from transformers import pipeline

    classifier = pipeline("zero-shot-image-classification", model=model, device=device)
    for start in range(0, len(paths), 32):
        batch = [str(path) for path in paths[start : start + 32]]
        results = classifier(batch, candidate_labels=["cat", "dog"], batch_size=32)
        log.tick(len(results))


def _load_batch(processor, paths):
    from PIL import Image

    images = [Image.open(path).convert("RGB") for path in paths]
    return processor(images, return_tensors="pt")["pixel_values"]


def tuned_script(model, paths, device, log):
    """Runs what a careful engineer would write: DataLoader workers, pinned memory, and half precision if it is fast."""
    import torch
    from transformers import AutoImageProcessor, AutoModel

    from embedstore.cli.tuning import tune_process

    tune_process()
    if device != "cpu":
        dtype = torch.float16
    elif torch.cpu._is_avx512_bf16_supported():
        dtype = torch.bfloat16
    else:
        dtype = torch.float32
    network = AutoModel.from_pretrained(model).vision_model.to(device, dtype)
    loader = torch.utils.data.DataLoader(
        paths,
        batch_size=8 if device == "cpu" else 128,
        num_workers=os.cpu_count(),
        collate_fn=partial(_load_batch, AutoImageProcessor.from_pretrained(model)),
        pin_memory=device != "cpu",
    )

    vectors = []
    for pixels in loader:
        with log.stage("model"), torch.inference_mode():
            output = network(pixels.to(device, dtype, non_blocking=True)).pooler_output
            vectors.append(output.float().cpu())
        log.tick(len(pixels))
    return torch.cat(vectors).numpy()


def _patch_clip_retrieval(weights_file, log):
    """Makes clip-retrieval load these image weights, preprocess as SigLIP does, and report each batch to `log`."""
    import open_clip
    import torch
    from clip_retrieval.clip_inference.mapper import ClipMapper

    encode_batch = ClipMapper.__call__

    def encode_and_log(mapper, batch):
        with log.stage("model"):
            result = encode_batch(mapper, batch)
        log.tick(len(batch["image_tensor"]))
        return result

    def load_image_weights(network, *_, **__):
        network.visual.trunk.load_state_dict(torch.load(weights_file))

    ClipMapper.__call__ = encode_and_log
    open_clip.factory.load_checkpoint = load_image_weights
    open_clip.create_model_and_transforms = partial(
        open_clip.create_model_and_transforms,
        image_mean=(0.5, 0.5, 0.5),
        image_std=(0.5, 0.5, 0.5),
        image_interpolation="bilinear",
        image_resize_mode="squash",
    )


def clip_retrieval(model, paths, device, log):
    """Runs `clip-retrieval inference`. `model` is the file that `inputs.save_as_open_clip` wrote."""
    os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", NO_ALBUMENTATIONS_UPDATE="1")
    import open_clip
    import pandas
    from clip_retrieval.clip_inference.main import main as inference

    _patch_clip_retrieval(model, log)
    unused_text_tower = {"layers": 1, "width": 64, "heads": 1}
    config = open_clip.get_model_config("ViT-B-16-SigLIP") | {"text_cfg": unused_text_tower}
    with tempfile.TemporaryDirectory() as out:
        config_file = Path(out, "bench.json")
        config_file.write_text(json.dumps(config))
        open_clip.add_model_config(config_file)
        inference(
            str(paths[0].parent),
            out,
            clip_model=f"open_clip:bench/{model}",
            enable_text=False,
            batch_size=32 if device == "cpu" else 256,
            num_prepro_workers=os.cpu_count(),
        )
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
    "plain loop": plain_loop,
    "zero-shot pipeline": zero_shot_pipeline,
    "clip-retrieval": clip_retrieval,
    "tuned script": tuned_script,
    "embedstore": whole_job,
    "embedstore --fast": partial(whole_job, fast=True),
    "embedstore --compile": partial(whole_job, compile=True),
    "embedstore --compile --fast": partial(whole_job, compile=True, fast=True),
    "embedstore --precision float32": partial(whole_job, precision="float32"),
    "model alone": model_alone,
}


def main():
    """Runs one contender, and saves its log and its first 256 vectors to OUT."""
    name, model, images, device, out = sys.argv[1:]
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    paths = sorted(Path(images).iterdir())
    log = Log()
    vectors = CONTENDERS[name](model, paths, device, log)
    first_vectors = [] if vectors is None else vectors[:256]
    np.savez(out, vectors=first_vectors, ticks=log.ticks, stages=json.dumps(log.stages))


if __name__ == "__main__":
    main()
