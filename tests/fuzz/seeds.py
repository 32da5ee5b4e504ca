"""Valid inputs for the fuzzers and the property tests to start from. As a script, it writes them to a folder."""

import io
import itertools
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


def pixels():
    """Yields small pictures of many kinds. The PNGs hold their rows as they are, which is how pixels.cpp reads them."""
    colours = Image.new("RGBA", (37, 21))
    colours.putdata([(7 * n % 256, n // 4, 3 * n % 200, n % 256) for n in range(37 * 21)])
    exif = Image.Exif()
    exif[0x0112] = 6
    for mode, kind, options in [
        ("RGB", "JPEG", {}),
        ("RGB", "JPEG", {"subsampling": 0, "optimize": True, "restart_marker_blocks": 2, "exif": exif}),
        ("L", "JPEG", {"quality": 100}),
        ("RGB", "WEBP", {"xmp": b'tiff:Orientation="1"'}),
        ("RGBA", "WEBP", {"exif": exif}),
        ("RGBA", "WEBP", {"lossless": True}),
    ]:
        colours.convert(mode).save(buffer := io.BytesIO(), kind, **options)
        yield buffer.getvalue()
    for depth, kind, interlaced in itertools.product((1, 4, 8, 16), (0, 2, 3, 4, 6), (0, 1)):
        chunks = [
            (b"IHDR", struct.pack(">IIBBBBB", 19, 11, depth, kind, 0, 0, interlaced)),
            (b"PLTE", bytes(range(18))),
        ]
        chunks += [(b"tRNS", bytes(6 if kind == 2 else 2))] * (depth == 8) + [(b"iTXt", b"a\0\1\0\0\0b")]
        chunks += [(b"IDAT", bytes([4, 1, 0, 3, 2, 4, 1])), (b"IEND", b"")]
        yield b"\x89PNG\r\n\x1a\n" + b"".join(struct.pack(">I", len(b)) + name + b + bytes(4) for name, b in chunks)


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
    for number, seed in enumerate(pixels() if sys.argv[1] == "pixels" else SEEDS[sys.argv[1]]):
        Path(sys.argv[2], f"seed{number}").write_bytes(seed)
