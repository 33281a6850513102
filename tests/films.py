"""Small videos and documents, made to order."""

import io
from fractions import Fraction

import av
import numpy as np
from support import picture, put

SIZE = (64, 48)


def scene(seed, size=SIZE):
    return np.asarray(picture(seed, size))


def shots(*seeds_and_seconds, rate=10):
    """The (time, pixels) of each frame of some still shots."""
    pictures = [scene(seed) for seed, seconds in seeds_and_seconds for _ in range(round(seconds * rate))]
    return [(number / rate, pixels) for number, pixels in enumerate(pictures)]


def film(frames, format="mp4", codec="libx264", *, rate=10, prepare=None, muxer=None, **options):
    """The bytes of a video of (time, pixels)."""
    with av.open(buffer := io.BytesIO(), "w", format, container_options=muxer or {}) as container:
        quality = {"crf": "12", "preset": "veryfast"} if codec == "libx264" else {"qmax": "2"}
        stream = container.add_stream(codec, rate=rate, options=quality | options)
        stream.height, stream.width, _ = frames[0][1].shape
        stream.codec_context.time_base = Fraction(1, 1000 if codec == "libx264" else rate)
        stream.codec_context.thread_count = 1
        if prepare:
            prepare(stream)
        for time, pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = round(time / stream.codec_context.time_base)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return buffer.getvalue()


def put_film(path, *seeds_and_seconds):
    return put(path, film(shots(*seeds_and_seconds)))


def document(format, *seeds):
    first, *others = [picture(seed) for seed in seeds]
    first.save(buffer := io.BytesIO(), format, save_all=True, append_images=others)
    return buffer.getvalue()


def shows(pixels, expected):
    """Whether two pictures are the same but for compression."""
    pixels, expected = np.asarray(pixels, float), np.asarray(expected, float)
    return pixels.shape == expected.shape and np.abs(pixels - expected).mean() < 8
