"""One row for each optimisation of the CPU path, of JPEG decoding and of prompts, in interleaved rounds."""

import argparse
import io
import statistics
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from PIL import Image

from embedstore.cli.tuning import tune_process
from embedstore.images.decode import decode
from embedstore.models.checkpoint import DEFAULT_MODEL, open_checkpoint
from embedstore.models.engine import Engine, engine_for
from embedstore.models.image_encoder import ImageEncoder
from embedstore.models.tokenizer import canonical
from embedstore.prompts.imagenet import imagenet_names
from embedstore.prompts.templates import fill, gather_templates
from embedstore.tables.reading import in_chunks
from embedstore.vectors import unit
from pipelines.bench.inputs import random_model
from pipelines.report import machine, print_table, spread


def race(title, contenders, count, rounds, to_vectors=np.asarray):
    """Each contender is a function that handles `count` things. The first is the reference."""
    rates, results = defaultdict(list), {}
    for name, contender in list(contenders.items()) * rounds:
        started = time.perf_counter()
        results[name] = contender()
        rates[name].append(count / (time.perf_counter() - started))
    vectors = {name: unit(to_vectors(result)) for name, result in results.items()}
    first, rows = next(iter(contenders)), []
    for name, each in rates.items():
        cosines = (vectors[name] * vectors[first]).sum(1)
        ratio = statistics.median(ours / theirs for ours, theirs in zip(each, rates[first], strict=True))
        rows.append([name, spread(each), f"{ratio:.2f}", f"{cosines.mean():.5f} / {cosines.min():.5f}"])
    print_table([title, "A second", "Ratio", "Cosine, mean / worst"], rows)


def model_steps(checkpoint, paths, rounds):
    pixels = np.stack([decode(path.read_bytes(), checkpoint.preprocess).pixels for path in paths])
    batches, usual = torch.from_numpy(pixels).split(8), Engine.choose("cpu")
    theirs = tf.AutoModel.from_pretrained(checkpoint.folder).vision_model
    int8 = replace(usual, eight_bits=True)
    build = partial(checkpoint.family.image_tower, checkpoint)
    rough = build(replace(int8, careful=False))

    def looped(tower):
        tower(batches[0][:2])  # the warm-up
        return lambda: torch.cat([tower(batch) for batch in batches])

    steps = {
        "transformers, float32": looped(lambda batch: theirs(batch.permute(0, 3, 1, 2) / 127.5 - 1).pooler_output),
        f"our forward pass, {usual}": looped(build(usual)),
        "+ the int8 kernels (the default)": looped(build(int8)),
        "+ int8 in every layer": looped(rough),
        "+ token merging (--fast)": looped(lambda batch: rough(batch, fast=True)),
    }
    race("Images in memory", steps, len(paths), rounds)


def so400m_steps(_, paths, rounds):
    """SigLIP's largest common image tower, at 224 pixels, with random weights."""
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = open_checkpoint(str(random_model(Path(folder), vision=sizes | {"patch_size": 14})))
        pixels = np.stack([decode(path.read_bytes(), checkpoint.preprocess).pixels for path in paths[:8]])
        steps = {}
        for precision in ("float32", "auto"):
            encoder = ImageEncoder(checkpoint, engine_for(checkpoint, "cpu", precision, fast=False))
            encoder.embed(pixels[:2])  # the guard, and the warm-up
            steps[str(encoder.engine)] = lambda encoder=encoder: encoder.embed(pixels).vectors
        race("so400m, images in memory", steps, len(pixels), rounds)


def decode_steps(checkpoint, paths, rounds):
    """Each JPEG is a mosaic of photos at their own resolution, so every pixel of the twelve million has real detail."""
    photos, jpegs = [Image.open(path).convert("RGB") for path in paths], []
    for first in range(8):
        mosaic = Image.new("RGB", (4032, 3024))
        for n, corner in enumerate((x, y) for y in range(0, 3024, 320) for x in range(0, 4032, 320)):
            mosaic.paste(photos[(first * 7 + n) % len(photos)], corner)
        scene = Image.blend(photos[first].resize(mosaic.size, Image.Resampling.BICUBIC), mosaic, 0.25)
        scene.save(file := io.BytesIO(), "JPEG", quality=92)
        jpegs.append(file.getvalue())
    steps = {
        "Pillow, full decode": lambda: [
            np.asarray(Image.open(io.BytesIO(jpeg)).resize((224, 224), 2)) for jpeg in jpegs
        ],
        "embedstore": lambda: [decode(jpeg, checkpoint.preprocess).pixels for jpeg in jpegs],
    }
    encoder = ImageEncoder(checkpoint, Engine.choose("cpu", "float32"))
    title = f"12-megapixel JPEGs of {np.mean([len(jpeg) for jpeg in jpegs]) / 1e6:.1f} MB, one core"
    race(title, steps, len(jpegs), rounds, lambda pictures: encoder.embed(np.stack(pictures)).vectors)


def prompt_steps(checkpoint, _, rounds):
    prompts = [fill(template, name) for name in imagenet_names()[::250] for template in gather_templates("openai-80")]
    usual, theirs = Engine.choose("cpu"), tf.AutoModel.from_pretrained(checkpoint.folder).text_model
    tokenizer, batches = tf.AutoTokenizer.from_pretrained(checkpoint.folder), list(in_chunks(iter(prompts), 32))

    def plain(batch):
        ids = tokenizer(list(map(canonical, batch)), padding="max_length", max_length=64, return_tensors="pt")
        return theirs(ids["input_ids"]).pooler_output

    build = checkpoint.family.text_builder(checkpoint)
    towers = {
        "transformers, float32": plain,
        f"our forward pass, {usual}": build(usual),
        "+ the int8 kernels (the default)": build(replace(usual, eight_bits=True, careful=False)),
    }
    steps = {name: lambda tower=tower: np.concatenate(list(map(tower, batches))) for name, tower in towers.items()}
    race("Prompts", steps, len(prompts), rounds)


STEPS = {"model": model_steps, "so400m": so400m_steps, "decode": decode_steps, "prompts": prompt_steps}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of real photos")
    parser.add_argument("--only", action="append", choices=STEPS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tune_process()
    print(machine())
    files = sorted(path for path in options.images.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    with torch.inference_mode():
        for step in options.only or STEPS:
            STEPS[step](open_checkpoint(DEFAULT_MODEL), files[:: max(1, len(files) // 16)][:16], options.rounds)
