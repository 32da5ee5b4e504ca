"""Valid inputs for the fuzzers and the property tests to start from. As a script, it writes them to a folder."""

import io
import struct
import sys
import tarfile
from pathlib import Path

from PIL import Image


def tar(style):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=style) as archive:
        for name in ("a.txt", "./a.cls", "__m__/b.txt", "b.txt", "d" * 90 + "/" + "é" * 40 + ".txt"):
            member = tarfile.TarInfo(name)
            member.size = 3
            archive.addfile(member, io.BytesIO(b"abc"))
    return buffer.getvalue()[:7680]


def picture(kind, orientation):
    buffer, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (3, 2)).save(buffer, kind, exif=exif)
    return buffer.getvalue()


def idx():
    """Three sequences of uint16 in two documents, for a .bin of 12 bytes."""
    return b"MMIDIDX\0\0" + struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 1, 2, 3, 0, 2, 6, 0, 2, 3)


SEEDS = {
    "tar": [b"\1" + tar(style) for style in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)],
    "image": [picture("JPEG", 6), picture("PNG", 3)],
    "idx": [b"\x0c\0" + idx()],
    "fasta": [b";c\n>a b\r\nACgt\nNN\n\n>c\n>d\nMK*"],
}

if __name__ == "__main__":
    for number, seed in enumerate(SEEDS[sys.argv[1]]):
        Path(sys.argv[2], f"seed{number}").write_bytes(seed)
