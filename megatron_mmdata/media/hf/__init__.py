"""This package lets a Transformers processor decide the placeholders and tensors of media.

| file | job |
|---|---|
| processor.py | Loads and calls the processor. voxtral.py adapts the one that takes no marks. |
| keywords.py | Turns the recipe's keys into the processor's keywords. |
| modalities.py, videos.py, sounds.py | Ask the processor what stands for an item, and decode items for it. |
| blanks.py | Lets the processor answer for an item's shape without computing on it. |
| probes.py | Learns at the start how the processor behaves, and refuses what packed rows cannot reproduce. |
| group.py | Has the processor make a micro-batch's tensors. joining.py joins those of several calls. |
| token_types.py, rope.py | Give the tensors that have an entry for each token: type ids and positions. |
| views.py | Finds where a picture lies in what the model sees, for coordinates and previews. |
| fast_paths.py, video_paths.py | Replace the common image and video processors with native code. |
| opening.py | Makes the group that a recipe asks for. |
"""
