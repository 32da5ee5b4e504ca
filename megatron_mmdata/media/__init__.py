"""This package says how many placeholders a picture, a video or a sound takes, and turns it into tensors.

base.py has the interface that the rest of the package uses. images.py, video.py and audio.py implement it with our own
code, and hf/ implements it with a Transformers processor. Both decode with decode.py (pictures), clips.py (video)
and sound.py, and resize with tiler.py.
"""
