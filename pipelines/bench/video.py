"""Measures encode-images --video on ten minutes of 1080p with a model that costs next to nothing, beside plain PyAV.

The film is a few of CLIPS, enlarged and repeated. Making it is not timed, and --rounds 0 does only that.
"""

import argparse
import random
import tempfile
from functools import partial
from pathlib import Path

import av
from PIL import Image

from pipelines.bench import inputs
from pipelines.bench.processes import Measured, compare, measure, measure_command
from pipelines.report import machine

RATE = 30
SHOTS = 4
SHOT_SECONDS = 5
FILM_SECONDS = 600

PLAIN_LOOP = """
import sys, av
with av.open(sys.argv[1]) as container:
    container.streams.video[0].thread_type = sys.argv[2]
    due = 0
    for frame in container.decode(video=0):
        if frame.time >= due:
            frame.to_ndarray(format="rgb24")
            due += 1
"""


def write_shots(clips: list[Path], file: Path, keyframe_interval: int) -> None:
    """Writes the start of each clip as 1080p H.264, at the 8 Mbit/s of a video that is made for upload."""
    with av.open(str(file), "w") as output:
        stream = output.add_stream("libx264", rate=RATE, options={"preset": "superfast", "g": str(keyframe_interval)})
        stream.width, stream.height = 1920, 1080
        stream.bit_rate = 8_000_000
        for shot, clip in enumerate(clips):
            with av.open(str(clip)) as container:
                frames = list(container.decode(video=0))
            for number in range(SHOT_SECONDS * RATE):
                pixels = frames[number % len(frames)].reformat(1920, 1080).to_ndarray()
                frame = av.VideoFrame.from_ndarray(pixels, "yuv420p")
                frame.pts = shot * SHOT_SECONDS * RATE + number
                output.mux(stream.encode(frame))
        output.mux(stream.encode())


def repeat(short: Path, film: Path) -> None:
    """Copies a video's packets again and again, until the film is long enough."""
    with av.open(str(film), "w") as output:
        stream = None
        for start in range(0, FILM_SECONDS, SHOTS * SHOT_SECONDS):
            with av.open(str(short)) as container:
                stream = stream or output.add_stream_from_template(container.streams.video[0])
                for packet in container.demux():
                    if packet.size:
                        packet.pts += int(start / packet.time_base)
                        packet.dts += int(start / packet.time_base)
                        packet.stream = stream
                        output.mux(packet)


def encode(file: Path, model: Path) -> Measured:
    with tempfile.TemporaryDirectory() as store:
        return measure_command("encode-images", file, "--video", "--out", store, "--model", model, "--device", "cpu")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, help="a folder of UCF101's clips")
    parser.add_argument("--keyframe-interval", type=int, default=250, help="250 is x264's default, and 30 a camera's")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", action="store_true", help="also time the plain loop with FFmpeg's frame threads")
    parser.add_argument("--work", type=Path, default=Path("build/video").resolve())
    options = parser.parse_args()

    print(machine())
    model = inputs.random_model(options.work / "model", tiny=True)
    film = options.work / f"film-{options.keyframe_interval}.mp4"
    if not film.exists():
        clips = random.Random(0).sample(sorted(options.clips.rglob("*.avi")), SHOTS)
        write_shots(clips, options.work / "shots.mp4", options.keyframe_interval)
        repeat(options.work / "shots.mp4", film)

    photo = options.work / "photo.jpg"  # shows what the command takes without a video, which is mostly PyTorch
    Image.new("RGB", (500, 375)).save(photo)

    programs = {"embedstore, the whole command": partial(encode, film, model)}
    programs["The same command on one photo"] = partial(encode, photo, model)
    programs["A plain PyAV loop"] = partial(measure, "-c", PLAIN_LOOP, film, "SLICE")  # which is PyAV's default
    if options.threads:
        programs["The same with frame threads"] = partial(measure, "-c", PLAIN_LOOP, film, "AUTO")
    if options.rounds:
        compare(f"Ten minutes of 1080p, {film.stat().st_size / 1e6:.0f} MB", programs, options.rounds)


if __name__ == "__main__":
    main()
