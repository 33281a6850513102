"""Measures each optimisation of the CPU path, of JPEG decoding and of prompts, in interleaved rounds."""

import argparse
import io
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
import transformers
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
from pipelines.bench.inputs import jpegs_in, random_model
from pipelines.bench.rounds import median_ratio, run_interleaved
from pipelines.report import machine, print_table, spread

# The sizes of SigLIP's so400m image tower.
SO400M = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "patch_size": 14,
}

# The width and height of a 12-megapixel photo.
MOSAIC_SIZE = (4032, 3024)

# The distance between the photos in a mosaic, in pixels.
TILE_SIZE = 320


def race(title, contenders, count, rounds, to_vectors=np.asarray):
    """Prints each contender's speed, and how close its vectors are to those of the first contender.

    A contender is a function that handles `count` images or prompts. `to_vectors` turns its result into vectors.
    """
    results = {}

    def timed(name):
        started = time.perf_counter()
        results[name] = contenders[name]()
        return count / (time.perf_counter() - started)

    rates_by_name = run_interleaved({name: partial(timed, name) for name in contenders}, rounds)
    vectors = {name: unit(to_vectors(result)) for name, result in results.items()}
    reference = next(iter(contenders))
    rows = []
    for name, rates in rates_by_name.items():
        cosines = (vectors[name] * vectors[reference]).sum(1)
        ratio = median_ratio(rates, rates_by_name[reference])
        rows.append([name, spread(rates), f"{ratio:.2f}", f"{cosines.mean():.5f} / {cosines.min():.5f}"])
    print_table([title, "A second", "Ratio", "Cosine, mean / worst"], rows)


def decode_all(paths, checkpoint):
    """Returns the pixels that the model takes, as [images, height, width, 3]."""
    return np.stack([decode(path.read_bytes(), checkpoint.preprocess).pixels for path in paths])


def model_steps(checkpoint, paths, rounds):
    """Races the image tower of transformers against ours, with one more optimisation in each row."""
    batches = torch.from_numpy(decode_all(paths, checkpoint)).split(8)
    float_engine = Engine.choose("cpu")
    int8_engine = replace(float_engine, eight_bits=True)
    build_tower = partial(checkpoint.family.image_tower, checkpoint)
    reference_model = transformers.AutoModel.from_pretrained(checkpoint.folder).vision_model
    all_int8_tower = build_tower(replace(int8_engine, careful=False))

    def reference_tower(batch):
        normalised = batch.permute(0, 3, 1, 2) / 127.5 - 1
        return reference_model(normalised).pooler_output

    def warmed_up(tower):
        """Runs a tower once, and returns a function that runs it on all the batches."""
        tower(batches[0][:2])
        return lambda: torch.cat([tower(batch) for batch in batches])

    steps = {
        "transformers, float32": warmed_up(reference_tower),
        f"our forward pass, {float_engine}": warmed_up(build_tower(float_engine)),
        "+ the int8 kernels (the default)": warmed_up(build_tower(int8_engine)),
        "+ int8 in every layer": warmed_up(all_int8_tower),
        "+ token merging (--fast)": warmed_up(partial(all_int8_tower, fast=True)),
    }
    race("Images in memory", steps, len(paths), rounds)


def so400m_steps(_checkpoint, paths, rounds):
    """Races float32 against the default on SigLIP's largest common image tower, at 224 pixels, with random weights."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = open_checkpoint(str(random_model(Path(folder), vision=SO400M)))
        pixels = decode_all(paths[:8], checkpoint)
        steps = {}
        for precision in ("float32", "auto"):
            encoder = ImageEncoder(checkpoint, engine_for(checkpoint, "cpu", precision, fast=False))
            encoder.embed(pixels[:2])  # the accuracy guard, and the warm-up
            steps[str(encoder.engine)] = partial(encoder.embed, pixels)
        race("so400m, images in memory", steps, len(pixels), rounds, lambda result: np.asarray(result.vectors))


def large_jpeg(photos, number):
    """Returns a 12-megapixel JPEG of one enlarged photo, blended with a mosaic so that every pixel has real detail."""
    width, height = MOSAIC_SIZE
    mosaic = Image.new("RGB", MOSAIC_SIZE)
    corners = product(range(0, height, TILE_SIZE), range(0, width, TILE_SIZE))
    for tile, (top, left) in enumerate(corners):
        mosaic.paste(photos[(number * 7 + tile) % len(photos)], (left, top))

    enlarged = photos[number].resize(MOSAIC_SIZE, Image.Resampling.BICUBIC)
    jpeg = io.BytesIO()
    Image.blend(enlarged, mosaic, 0.25).save(jpeg, "JPEG", quality=92)
    return jpeg.getvalue()


def decode_steps(checkpoint, paths, rounds):
    """Races Pillow's full decode of large JPEGs against ours."""
    photos = [Image.open(path).convert("RGB") for path in paths]
    jpegs = [large_jpeg(photos, number) for number in range(8)]

    def decode_by_pillow(jpeg):
        return np.asarray(Image.open(io.BytesIO(jpeg)).resize((224, 224), Image.Resampling.BILINEAR))

    steps = {
        "Pillow, full decode": lambda: [decode_by_pillow(jpeg) for jpeg in jpegs],
        "embedstore": lambda: [decode(jpeg, checkpoint.preprocess).pixels for jpeg in jpegs],
    }
    encoder = ImageEncoder(checkpoint, Engine.choose("cpu", "float32"))
    megabytes = np.mean([len(jpeg) for jpeg in jpegs]) / 1e6
    title = f"12-megapixel JPEGs of {megabytes:.1f} MB, one core"
    race(title, steps, len(jpegs), rounds, lambda pictures: encoder.embed(np.stack(pictures)).vectors)


def prompt_steps(checkpoint, _paths, rounds):
    """Races the text tower of transformers against ours, on 80 prompts for each of four classes."""
    prompts = []
    for name in imagenet_names()[::250]:
        prompts.extend(fill(template, name) for template in gather_templates("openai-80"))
    batches = list(in_chunks(iter(prompts), 32))
    float_engine = Engine.choose("cpu")
    reference_model = transformers.AutoModel.from_pretrained(checkpoint.folder).text_model
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)

    def reference_tower(batch):
        texts = [canonical(prompt) for prompt in batch]
        tokens = tokenizer(texts, padding="max_length", max_length=64, return_tensors="pt")
        return reference_model(tokens["input_ids"]).pooler_output

    def encode_all(tower):
        return np.concatenate([tower(batch) for batch in batches])

    build_tower = checkpoint.family.text_builder(checkpoint)
    towers = {
        "transformers, float32": reference_tower,
        f"our forward pass, {float_engine}": build_tower(float_engine),
        "+ the int8 kernels (the default)": build_tower(replace(float_engine, eight_bits=True, careful=False)),
    }
    steps = {name: partial(encode_all, tower) for name, tower in towers.items()}
    race("Prompts", steps, len(prompts), rounds)


STEPS = {"model": model_steps, "so400m": so400m_steps, "decode": decode_steps, "prompts": prompt_steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a folder of real photos")
    parser.add_argument("--only", action="append", choices=STEPS)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    tune_process()
    print(machine())
    paths = jpegs_in(options.images, 16)
    with torch.inference_mode():
        for step in options.only or STEPS:
            STEPS[step](open_checkpoint(DEFAULT_MODEL), paths, options.rounds)


if __name__ == "__main__":
    main()
