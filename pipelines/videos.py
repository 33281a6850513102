"""Measures the choice of frames on UCF101's clips: the accuracy that it gives, and the shots that it finds.

CLIPS is a folder with files such as v_JumpRope_g01_c01.avi at any depth.
"""

import argparse
import random
import re
import tempfile
from collections import defaultdict
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
from PIL import Image

import embedstore
from embedstore.formats.index import read_index
from embedstore.images.shots import looked_at
from embedstore.images.video import Video
from pipelines.report import machine, print_table

CLASSES = Path(__file__).with_name("ucf101.txt")
TEMPLATE = "a photo of a person doing {label}"
EVEN_FRAMES = 8
FILM_CLIPS = 50
FILM_RATE = 25


def class_of(clip: Path) -> str:
    """Returns `jump rope` for v_JumpRope_g01_c01.avi."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", clip.name.split("_")[1]).lower()


def sample(clips: list[Path], per_class: int) -> list[Path]:
    by_class = defaultdict(list)
    for clip in clips:
        by_class[class_of(clip)].append(clip)
    chooser = random.Random(0)
    return [clip for members in by_class.values() for clip in chooser.sample(members, min(per_class, len(members)))]


def even_frames(clip: Path) -> list[Image.Image]:
    """Returns the middle frame of each eighth of a clip."""
    with av.open(str(clip)) as container:
        frames = list(container.decode(video=0))
    positions = (np.arange(EVEN_FRAMES) + 0.5) * len(frames) / EVEN_FRAMES
    return [frames[int(position)].to_image() for position in positions]


def measure_accuracy(clips: list[Path], work: Path) -> None:
    """Prints the top-1 of one answer for each video, beside that of the mean of even frames."""
    store, index, predictions = work / "store", work / "index", work / "predictions.parquet"
    summary = embedstore.encode_images(clips, out=store, video=True, layers=False)
    embedstore.build_prototypes(store=store, classes=CLASSES, template=[TEMPLATE], out=index)
    embedstore.classify(store, index=index, out=predictions, group_by="file_uri")
    answers = {Path(row["file_uri"]).name: row["prediction"] for row in pq.read_table(predictions).to_pylist()}
    ours = np.array([answers[clip.name] == class_of(clip) for clip in clips])

    classes = read_index(index)
    embedder = embedstore.Embedder(store=store)
    means = np.array([embedder.images(even_frames(clip)).mean(0) for clip in clips])
    best_classes = (means @ classes.prototypes.T).argmax(1)
    even = np.array([classes.ids[best] == class_of(clip) for best, clip in zip(best_classes, clips, strict=True)])

    rows = [
        ["The mean of even frames", EVEN_FRAMES, f"{100 * even.mean():.1f}", (even & ~ours).sum()],
        ["--video", f"{summary.encoded / len(clips):.2f}", f"{100 * ours.mean():.1f}", (ours & ~even).sum()],
    ]
    print_table(
        [f"{len(clips)} clips, 101 classes", "Frames a clip", "Top-1, %", "Clips that only it gets right"], rows
    )


def join(clips: list[Path], film: Path) -> list[float]:
    """Writes the clips one after another as H.264, and returns the time at which each starts."""
    starts = []
    count = 0
    with av.open(str(film), "w") as output:
        # Keyframes at the cuts would give them away.
        stream = output.add_stream("libx264", rate=FILM_RATE, options={"preset": "superfast", "sc_threshold": "0"})
        stream.width, stream.height = 320, 240
        for clip in clips:
            starts.append(count / FILM_RATE)
            with av.open(str(clip)) as container:
                for frame in container.decode(video=0):
                    copy = av.VideoFrame.from_ndarray(frame.reformat(320, 240).to_ndarray(), "yuv420p")
                    copy.pts = count
                    count += 1
                    output.mux(stream.encode(copy))
        output.mux(stream.encode())
    return starts


def measure_shots(clips: list[Path], work: Path, films: int) -> None:
    """Prints how many frames each clip of a film gets. The clips are of different takes, as UCF101 groups them."""
    by_take = {clip.name.rpartition("_")[0]: clip for clip in clips}
    rows = []
    for seed in range(films):
        starts = join(random.Random(seed).sample(list(by_take.values()), FILM_CLIPS), work / "film.mp4")
        with (work / "film.mp4").open("rb") as file, Video(file) as video:
            times = [frame.time + 0.001 for frame, is_chosen in looked_at(video, None) if is_chosen]
        counts = np.bincount(np.searchsorted(starts, times) - 1, minlength=FILM_CLIPS)
        rows.append([seed + 1, f"{video.end:.0f}", np.count_nonzero(counts), f"{counts.mean():.2f}"])
    print_table([f"Film of {FILM_CLIPS} clips", "Seconds", "Clips with a row", "Rows a clip"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path)
    parser.add_argument("--per-class", type=int, default=18, help="clips of each class to classify, or 0")
    parser.add_argument("--films", type=int, default=3)
    options = parser.parse_args()

    print(machine())
    clips = sorted(options.clips.resolve().rglob("v_*.avi"))
    with tempfile.TemporaryDirectory() as work:
        if options.films:
            measure_shots(clips, Path(work), options.films)
        if options.per_class:
            measure_accuracy(sample(clips, options.per_class), Path(work))


if __name__ == "__main__":
    main()
