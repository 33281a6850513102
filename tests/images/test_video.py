"""Which frames are chosen, and what they look like. No model runs."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from films import film, scene, shots, shows
from PIL import Image
from support import put

from embedstore.images.decode import Undecodable
from embedstore.images.shots import looked_at
from embedstore.images.video import Video
from embedstore.images.video_pixels import exif_of_video, raster_of
from embedstore.sources.fetch import fetch


def chosen(data, rate=None):
    """The times of the chosen frames, and the damage."""
    with Video(io.BytesIO(data)) as video:
        return [round(frame.time, 3) for frame, is_chosen in looked_at(video, rate) if is_chosen], video.damage


def fetched(file, *times):
    pictures = dict(fetch([f"{file}#t={time:g}" for time in times]))
    return [np.asarray(Image.open(io.BytesIO(pictures[f"{file}#t={time:g}"]))) for time in times]


@pytest.mark.parametrize(
    "options",
    [
        {"g": "250", "sc_threshold": "0"},
        {"g": "10", "sc_threshold": "0"},
        {"x264-params": "open-gop=1:keyint=10:scenecut=0"},
        {"x264-params": "intra-refresh=1:keyint=10:scenecut=0"},
        {"format": "mpegts", "g": "20"},
        {"format": "matroska", "muxer": {"live": "1"}},  # without an index
        {"format": "avi", "codec": "mpeg4", "bf": "2"},
    ],
    ids=str,
)
def test_each_shot_gives_one_frame_that_can_be_fetched_again(options, tmp_path):
    data = film(shots((1, 7.3), (2, 3), (1, 3), (3, 5)), **options)
    times, damage = chosen(data)
    assert np.searchsorted([7.3, 10.3, 13.3], times, "right").tolist() == [0, 1, 2, 3] and not damage
    pictures = fetched(put(tmp_path / "film", data), *times[::-1])
    assert all(map(shows, pictures, map(scene, [3, 1, 2, 1])))


def test_a_long_scene_costs_a_few_rows_and_a_small_visitor_gets_one():
    random = np.random.default_rng(0)
    frames = []
    for number in range(1200):  # twenty minutes of noise and fading light
        pixels = scene(1) * (1 - number / 4000) + random.normal(0, 4, (48, 64, 1))
        if 700 <= number < 703:
            pixels[20:30, 20:30] = 255
        frames.append((number, pixels.clip(0, 255).astype(np.uint8)))
    times, _ = chosen(film(frames, rate=1))
    assert 700 in times and len(times) <= 7


def test_a_scene_that_never_rests_gives_ever_fewer_frames():
    frames = [(number / 2, np.roll(scene(1), 7 * number, 1)) for number in range(600)]
    assert chosen(film(frames, rate=2))[0] == [0, 4, 16, 52, 160]


def test_frames_that_are_held_for_long_are_all_stored():
    frames = [*shots((1, 2)), (2.1, scene(2)), (30, scene(3)), (33, scene(4)), (36, scene(5)), (39, scene(5))]
    assert chosen(film(frames))[0] == [0, 2.1, 30, 33, 36]


@pytest.mark.parametrize("keyframes", ["7", "250"])
def test_a_fixed_rate_gives_even_times(keyframes):
    data = film(shots((1, 6)), g=keyframes)
    assert chosen(data, 2)[0] == [n / 2 for n in range(12)]
    assert chosen(data, 0.4)[0] == [0, 2.5, 5]


def test_times_count_from_a_late_start_and_go_on_where_the_clock_jumps_back(tmp_path):
    late = film([(100 + time, pixels) for time, pixels in shots((1, 3), (2, 3))], "mpegts")
    data = late + film(shots((3, 3)), "mpegts")
    times, _ = chosen(data)
    assert times == pytest.approx([0, 3, 6], abs=0.6)
    assert all(map(shows, fetched(put(tmp_path / "joined.ts", data), *times), map(scene, [1, 2, 3])))


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_frame_is_turned_upright(degrees, is_mirrored, tmp_path):
    data = film(shots((1, 0.1)), prepare=lambda stream: stream.set_display_rotation(degrees, hflip=is_mirrored))
    expected = np.rot90(scene(1), degrees // 90)
    assert shows(*fetched(put(tmp_path / "a.mp4", data), 0), np.fliplr(expected) if is_mirrored else expected)


def test_wide_pixels_become_square(tmp_path):
    data = film(
        shots((1, 0.1)), prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2))
    )
    assert shows(*fetched(put(tmp_path / "a.mp4", data), 0), scene(1, (128, 48)))


@pytest.mark.parametrize(("transfer", "grey_card", "paper"), [(16, 0.38, 0.58), (18, 0.38, 0.75)])
def test_hdr_shows_a_grey_card_as_grey_and_paper_as_nearly_white(transfer, grey_card, paper):
    """The signals for PQ and HLG are those of ITU-R BT.2408. In ordinary video, the card is at about 42%."""
    signal = np.repeat(np.array([0, grey_card, paper, 1]) * 65535, 3).reshape(1, 4, 3).astype(np.uint16)
    frame = av.VideoFrame.from_ndarray(signal, "rgb48le")
    frame.color_trc = transfer
    black, card, white, brightest = raster_of(frame, Fraction(1), {}).pixels[0, :, 1]
    assert black == 0 and 100 < card < 116 and 225 < white < brightest


@pytest.mark.parametrize("options", [{"format": "matroska"}, {"format": "avi", "codec": "mpeg4"}], ids=str)
def test_a_file_that_is_cut_short_gives_its_first_frames_and_says_so(options):
    data = film(shots(*((seed, 3) for seed in range(8))), **options)
    times, damage = chosen(data[: 3 * len(data) // 4])
    assert 2 <= len(times) < 8 and damage.startswith("damaged")


def test_reading_goes_on_after_damage():
    data = bytearray(film(shots(*((seed, 3) for seed in range(4))), g="10"))
    with av.open(io.BytesIO(data)) as container:
        start = list(container.demux())[45].pos
    data[start : start + 8] = b"\xff" * 8
    times, damage = chosen(bytes(data))
    assert times == [0, 3, 6, 9] and damage.startswith("damaged")


def test_a_file_without_a_picture_says_so():
    with av.open(buffer := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 1024), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        container.mux([*stream.encode(sound), *stream.encode()])
    with pytest.raises(Undecodable, match="no picture"):
        chosen(buffer.getvalue())


def test_a_playlist_opens_nothing_else(site, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site.files["other.ts"] = film(shots((1, 1)), "mpegts")
    put(tmp_path / "other.ts", site.files["other.ts"])
    for target in ("other.ts", f"{site.url}/other.ts"):
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
        for name, text in {"list.m3u8": playlist, "concat.mp4": f"ffconcat version 1.0\nfile '{target}'\n"}.items():
            with put(tmp_path / name, text).open("rb") as file, pytest.raises(Undecodable, match="not a video"):
                Video(file)
    assert not site.asked
    with av.open(str(put(tmp_path / "concat.mp4", "ffconcat version 1.0\nfile 'other.ts'\n"))) as unguarded:
        assert next(unguarded.decode(video=0))  # so the script is one that FFmpeg would follow


def test_a_phone_says_when_and_where():
    tags = {"creationdate": "2025-04-03T10:00:00+0200", "location.ISO6709": "+48.8577-002.2950+035.0/", "make": "Apple"}
    columns = exif_of_video({f"com.apple.quicktime.{name}": value for name, value in tags.items()})
    assert str(columns.pop("taken")) == "2025-04-03 10:00:00"
    assert columns == {"camera": "Apple", "latitude": 48.8577, "longitude": -2.295}
