"""Training on images, with no code for any one model family.

The *vision tower* is the part of an image-text model that turns an image into one vector for each image token. We run
it apart from the language model, in two steps:

1. Record (`recording.py`). The stock model runs on one image alone, in a copy that has weights only for the tower. A
   hook captures the arguments that reach the decoder, and ends the pass. The image's vectors are among them.
2. Replay (`placing.py`). The model that is being trained runs on token ids without pixels. A hook on its decoder writes
   the recorded vectors over the image tokens' embeddings.

The replay works on any subset of the tokens, so packing and context parallelism may cut anywhere. Every rank holds the
whole tower, so the tower runs no collective, and a rank without images simply skips it. `probing/images.py` checks that
the two steps give the stock model's result, and refuses the model if they do not.
"""
