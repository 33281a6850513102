"""Reads the frames of a video with FFmpeg, in order, and decodes no more of them than the caller needs.

Times are seconds from the start of the video, as a player shows them.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple, Self, TypeAlias

import av
from av.video.frame import VideoFrame

from embedstore.images.decode import MAX_PIXELS, Undecodable

# FFmpeg may use only these formats, each of which holds its own pictures. A playlist or a concat script names other
# files and addresses instead. It also gets no protocol, so it can open nothing by itself.
FORMATS = ("mov", "matroska", "avi", "mpegts", "mpeg", "mpegvideo", "flv", "asf", "ogg")
OPEN_OPTIONS = {"format_whitelist": ",".join(FORMATS), "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
INDEXED_FORMATS = ("mov", "matroska", "avi")  # in the others a seek is a guess, and the clock may jump
CHECKED_CODECS = ("h264", "hevc")  # these check the structure of a packet that they skip, at almost no cost

TOLERANCE = 0.001  # seconds within which two times are the same
BRIEF = 0.3  # a frame that is shown for no more seconds than this may go unseen
MAX_WAITING_PACKETS = 512  # that are held back in the hope of a keyframe
REORDERED_PACKETS = 16  # the furthest that a packet can be from its place in the order of showing
MAX_MISSING_SECONDS = 0.5  # by which a whole video may fall short of the length in its header
MAX_STREAM_GAP = 60  # seconds between two packets of a format without an index
MAX_KEYFRAMES_BACK = 3  # from which a frame is decoded, if one is not enough
DEFAULT_RATE = 25  # frames a second, for a video that has no times

Packet: TypeAlias = "av.Packet[Any]"


class Frame(NamedTuple):
    time: float
    image: VideoFrame


class Video:
    """An open video. Reading goes on past damage, and `damage` then describes the first that was met."""

    def __init__(self, file: BinaryIO, threads: int = 1) -> None:
        """Raises Undecodable if the file is no video, or has no picture."""
        self.damage: str | None = None
        self.end = 0.0  # of the last frame that has been read
        try:
            self._container = av.open(_Nameless(file), "r", options=OPEN_OPTIONS, metadata_errors="ignore")
        except av.FFmpegError:
            raise Undecodable("not a video in a known format, or its index is missing") from None
        streams = [stream for stream in self._container.streams.video if not _is_cover(stream)]
        streams.sort(key=_frame_area, reverse=True)  # a camera may record a small preview too
        if not streams or streams[0].codec_context is None:
            self._container.close()
            raise Undecodable("cannot decode: its codec is not known" if streams else "it has no picture")

        self._stream = streams[0]
        self._codec = self._stream.codec_context
        self._codec.thread_type = "AUTO"
        self._codec.thread_count = threads
        self._format = self._container.format.name.partition(",")[0]
        self._tick = float(self._stream.time_base or 1)  # seconds
        self._origin = (self._container.start_time or 0) / av.time_base
        self._end_of_any_stream = 0.0
        self._has_met_keyframe = False
        self._has_new_frame = False  # since the decoder was last emptied
        self._recent_times: deque[float] = deque(maxlen=REORDERED_PACKETS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    @property
    def pixel_aspect(self) -> Fraction:
        """A pixel's width over its height."""
        return self._stream.sample_aspect_ratio or Fraction(1)

    @property
    def metadata(self) -> dict[str, str]:
        return self._container.metadata

    def skim(self, next_due: Callable[[float], float], *, is_exact: bool) -> Iterator[Frame]:
        """Yields frames in order. `next_due(time)` is the latest that a frame may follow the one at `time`.

        Packets are held back until a frame is due, and are never decoded if a keyframe comes first. Unless `is_exact`,
        brief frames that no other frame depends on are left out too.
        """
        waiting: list[Packet] = []
        latest = due = -math.inf  # the time of the latest decoded packet, and the time by which the next is needed
        restarted_at = -math.inf
        may_skip = True
        for packet in self._packets():
            time = self._seconds(packet.pts)
            if time < restarted_at:
                continue  # it is shown before the keyframe, and depends on packets that were skipped
            if packet.is_keyframe and waiting and may_skip and time <= due + TOLERANCE:
                yield from self._skip(waiting)
                may_skip = self._has_new_frame  # in some streams, a keyframe alone gives no picture
                self._has_new_frame = False
                restarted_at = time
                waiting = []

            waiting.append(packet)
            is_needed = time >= due - TOLERANCE or time <= latest
            if is_needed or packet.is_keyframe or len(waiting) >= MAX_WAITING_PACKETS:
                yield from self._decode_all(waiting, is_exact=is_exact)
                waiting = []
                latest = max(latest, time)
                due = next_due(latest)

        yield from self._decode_all(waiting, is_exact=is_exact)
        yield from self._decode(None)
        self._check_length()

    def frame_at(self, time: float) -> Frame | None:
        """Returns the frame that is shown at a time, or None if there is none."""
        self._seek(time if self._format in INDEXED_FORMATS else None)
        shown = self._last_frame_until(time, keyframes=1)
        if shown and shown.time >= time - BRIEF:
            return shown
        # The index is missing or wrong, or the picture is built up over several keyframes.
        self._seek(None)
        return self._last_frame_until(time, keyframes=MAX_KEYFRAMES_BACK)

    def _last_frame_until(self, time: float, keyframes: int) -> Frame | None:
        shown = None
        for frame in self._frames_around(time, keyframes):
            if frame.time > time + TOLERANCE:
                break
            shown = frame
        return shown

    def _seek(self, time: float | None) -> None:
        """Goes to a keyframe before a time, or to the start."""
        with suppress(av.FFmpegError):
            if time is None and self._format not in INDEXED_FORMATS:
                self._container.seek(0, unsupported_byte_offset=True)
            else:
                # An index goes by the order of decoding, in which a keyframe may come a little before it is shown.
                ticks = int(((time or 0) - BRIEF + self._origin) / self._tick)
                self._container.seek(max(0, ticks), stream=self._stream)
        self._codec.flush_buffers()

    def _frames_around(self, time: float, keyframes: int) -> Iterator[Frame]:
        """Yields the frames from so many keyframes before a time onward."""
        packets = self._packets()
        groups: deque[list[Packet]] = deque([[]], maxlen=keyframes)  # each begins with a keyframe
        for packet in packets:
            is_later = self._seconds(packet.pts) > time + TOLERANCE
            if packet.is_keyframe and not is_later:
                groups.append([])
            groups[-1].append(packet)
            if is_later:
                break
        for group in groups:
            yield from self._decode_all(group, is_exact=True)
        for packet in packets:
            yield from self._decode(packet)
        yield from self._decode(None)

    def _packets(self) -> Iterator[Packet]:
        """Yields the packets of the picture, each with a `pts` on one clock that never jumps."""
        usual_step = max(1, round(1 / float(self._stream.guessed_rate or DEFAULT_RATE) / self._tick))
        shift = 0
        previous: int | None = None  # the time at which the last packet is decoded
        for packet in self._demux():
            stamp = packet.pts if packet.dts is None else packet.dts
            expected = 0 if previous is None else previous + usual_step
            if stamp is None:
                stamp = expected - shift
            elif packet.dts is not None and previous is not None and self._is_jump(stamp + shift - expected):
                shift = expected - stamp  # as where two recordings were joined
            previous = stamp + shift
            packet.pts = shift + (stamp if packet.pts is None else packet.pts)
            self.end = max(self.end, self._seconds(packet.pts + (packet.duration or usual_step)))
            self._has_met_keyframe |= packet.is_keyframe
            yield packet

    def _is_jump(self, ticks: int) -> bool:
        """Returns whether a packet that comes so much later than expected shows that the clock was set anew."""
        seconds = ticks * self._tick
        return seconds < -1 or (seconds > MAX_STREAM_GAP and self._format not in INDEXED_FORMATS)

    def _demux(self) -> Iterator[Packet]:
        """Yields the packets of the picture as the file has them, until its end or until it cannot be followed."""
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
                    self._end_of_any_stream = max(self._end_of_any_stream, end)
                if packet.stream_index == self._stream.index and packet.size:
                    yield packet
        except av.FFmpegError:
            self._note_damage(self.end)

    def _decode_all(self, packets: list[Packet], *, is_exact: bool) -> Iterator[Frame]:
        for packet in packets:
            time = self._seconds(packet.pts)
            is_brief = any(0 < other - time <= BRIEF for other in self._recent_times)
            self._recent_times.append(time)
            self._codec.skip_frame = "NONREF" if is_brief and not is_exact else "DEFAULT"
            yield from self._decode(packet)

    def _skip(self, packets: list[Packet]) -> Iterator[Frame]:
        """Passes over packets, yields the frames that the decoder still holds, and readies it for a keyframe."""
        if self._codec.name in CHECKED_CODECS:
            self._codec.skip_frame = "NONKEY"
            for packet in packets:
                yield from self._decode(packet)
        yield from self._decode(None)
        self._codec.flush_buffers()

    def _decode(self, packet: "Packet | None") -> Iterator[Frame]:
        """Gives the decoder a packet, or None at the end, and yields the sound frames that come out."""
        try:
            images = self._codec.decode(packet)
        except av.FFmpegError:
            self._note_damage(self._seconds(packet.pts) if packet else self.end)
            return
        for image in images:
            time = max(0.0, self._seconds(image.pts))
            if image.is_corrupt:
                self._note_damage(time)
            else:
                self._has_new_frame = True
                yield Frame(time, image)

    def _check_length(self) -> None:
        """Notes as damage that the file ends sooner than its header says."""
        if self._format == "mov":
            stated = (self._stream.duration or 0) * self._tick
        elif self._format == "avi":
            stated = self._stream.frames * self._tick
        elif self._format == "matroska":
            stated = (self._container.duration or 0) / av.time_base
        else:
            return  # the length of the other formats is a guess
        if max(self.end, self._end_of_any_stream) < stated - MAX_MISSING_SECONDS:
            self.damage = f"damaged: it ends after {self.end:.1f} of its {stated:.1f} s"

    def _note_damage(self, time: float) -> None:
        if self._has_met_keyframe and not self.damage:  # a broadcast may well begin between two keyframes
            self.damage = f"damaged: some frames cannot be read, from about {time:.0f} s on"

    def _seconds(self, ticks: int | None) -> float:
        return self.end if ticks is None else ticks * self._tick - self._origin


class _Nameless:
    """A file without its name, so that FFmpeg goes by its bytes alone and learns no path."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int = 0) -> int:
        """Seeks, or returns -1 as FFmpeg expects. It tries offsets that a short or damaged file does not have."""
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):
            return -1


def _frame_area(stream: av.VideoStream) -> int:
    """Returns the pixels of a stream's frames, or 0 if its codec is not known."""
    codec = stream.codec_context
    return codec.width * codec.height if codec else 0


def _is_cover(stream: av.VideoStream) -> bool:
    """Returns whether a stream is only a still picture, such as the cover of an album."""
    return bool(stream.disposition & av.stream.Disposition.attached_pic)
