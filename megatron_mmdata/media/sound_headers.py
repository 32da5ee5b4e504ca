"""This module reads the length of a sound from its header, for the files whose header is exact.

FFmpeg gives a duration for every file, but does not say whether it has read it or guessed it from the bit rate.
"""

import struct
from typing import NamedTuple

from ..formats.records import Blob
from .blob_file import BlobFile, open_blob
from .tracks import open_track

WAV_FORMAT = struct.Struct("<HHIIHH")
WAV_CODECS_OF_FIXED_WIDTH = (1, 3, 6, 7)
"""These are integers, floats, A-law and mu-law."""
WAV_EXTENSIBLE = 0xFFFE
MAX_WAV_CHUNKS = 64

MP3_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
"""The keys are a frame header's version bits, for MPEG 1, 2 and 2.5."""
XING_TAG = struct.Struct(">4sIII100x4x4s17x3s")
XING_HAS_ALL_FIELDS = 0xF
MP3_DECODER_DELAY = 529
ID3V1_BYTES = 128

OGG_PAGE = struct.Struct("<4sBBqIIIB")
OGG_LAST_PAGE = 4
MAX_OGG_PAGE_BYTES = 65_307


class SoundLength(NamedTuple):
    """A SoundLength is the number of samples that decoding gives for each channel, at the file's own rate."""

    samples: int
    rate: int


def length_in_header(blob: Blob) -> SoundLength | None:
    """Returns the length of a WAV, FLAC, MP3 or Ogg file, or None if only decoding can tell it."""
    with open_blob(blob) as file:
        start = _end_of_id3(file)
        magic = _read(file, start, 4)
        try:
            if magic == b"RIFF":
                length = _wav_length(file, start, blob.size)
            elif magic == b"fLaC":
                length = _flac_length(file, start)
            elif magic == b"OggS":
                length = _ogg_length(file, blob)
            else:
                length = _mp3_length(file, start, blob.size)
        except struct.error:  # The file ends within its header.
            return None
    return length if length and length.samples > 0 and length.rate > 0 else None


def _read(file: BlobFile, offset: int, count: int) -> bytes:
    file.seek(offset)
    return file.read(count)


def _end_of_id3(file: BlobFile) -> int:
    """Returns where the sound starts, after any ID3v2 tag."""
    head = _read(file, 0, 10)
    if len(head) < 10 or not head.startswith(b"ID3"):
        return 0
    size = 0
    for byte in head[6:]:
        size = size << 7 | byte
    return len(head) + size


def _wav_length(file: BlobFile, start: int, file_size: int) -> SoundLength | None:
    rate = bytes_per_sample = 0
    offset = start + len(b"RIFFsizeWAVE")
    for _ in range(MAX_WAV_CHUNKS):
        name, size = struct.unpack("<4sI", _read(file, offset, 8))
        offset += 8
        if name == b"fmt ":
            fields = _read(file, offset, min(size, 26))
            codec, channels, rate, _, bytes_per_sample, bits = WAV_FORMAT.unpack_from(fields)
            if codec == WAV_EXTENSIBLE:
                (codec,) = struct.unpack_from("<H", fields, 24)
            if codec not in WAV_CODECS_OF_FIXED_WIDTH or bytes_per_sample * 8 != channels * bits:
                return None
        elif name == b"data":
            # A file that was written to a pipe, or was cut short, has less than its header says.
            stored = min(size, file_size - offset)
            return SoundLength(stored // bytes_per_sample, rate) if bytes_per_sample else None
        offset += size + size % 2
    return None


def _flac_length(file: BlobFile, start: int) -> SoundLength:
    """Reads STREAMINFO, whose number of samples is 0 if the encoder could not go back to write it."""
    (bits,) = struct.unpack(">Q", _read(file, start + 18, 8))
    return SoundLength(samples=bits & (1 << 36) - 1, rate=bits >> 44)


def _mp3_length(file: BlobFile, start: int, file_size: int) -> SoundLength | None:
    """Reads the tag that LAME and FFmpeg write into the first frame, if it describes the whole file."""
    (header,) = struct.unpack(">I", _read(file, start, 4))
    version, layer, rate_index = header >> 19 & 3, header >> 17 & 3, header >> 10 & 3
    is_layer_3 = header >> 21 == 0x7FF and layer == 1 and version in MP3_RATES and rate_index < 3
    if not is_layer_3:
        return None
    is_mono = header >> 6 & 3 == 3
    if version == 3:
        samples_per_frame, side_info_bytes = 1152, 17 if is_mono else 32
    else:
        samples_per_frame, side_info_bytes = 576, 9 if is_mono else 17

    tag = _read(file, start + 4 + side_info_bytes, XING_TAG.size)
    name, flags, frames, stream_bytes, encoder, gaps = XING_TAG.unpack(tag)
    if name not in (b"Xing", b"Info") or flags != XING_HAS_ALL_FIELDS or encoder not in (b"LAME", b"Lavf", b"Lavc"):
        return None
    if file_size - start - stream_bytes not in (0, ID3V1_BYTES):  # It has been cut, or joined to another.
        return None
    delay, padding = divmod(int.from_bytes(gaps, "big"), 1 << 12)
    samples = frames * samples_per_frame - delay - max(padding, MP3_DECODER_DELAY)
    return SoundLength(samples, MP3_RATES[version][rate_index])


def _ogg_length(file: BlobFile, blob: Blob) -> SoundLength | None:
    """Returns what the last page says, if that page closes the stream with which the file begins."""
    first_serial = OGG_PAGE.unpack(_read(file, 0, OGG_PAGE.size))[4]
    tail = _read(file, max(0, blob.size - MAX_OGG_PAGE_BYTES), MAX_OGG_PAGE_BYTES)
    page = tail[tail.rfind(b"OggS") :]
    _, _, flags, _, serial, _, _, segments = OGG_PAGE.unpack_from(page)
    page_bytes = OGG_PAGE.size + segments + sum(page[OGG_PAGE.size : OGG_PAGE.size + segments])
    if serial != first_serial or not flags & OGG_LAST_PAGE or page_bytes != len(page):
        return None
    with open_track(blob, "audio") as (_, stream):
        codec = stream.codec_context
        if stream.start_time or not stream.duration:
            return None
        samples = int(stream.duration * stream.time_base * codec.sample_rate)
        if "opus" in codec.name:
            samples -= struct.unpack_from("<H", codec.extradata, 10)[0]  # The decoder drops its pre-skip.
        return SoundLength(samples, codec.sample_rate)
