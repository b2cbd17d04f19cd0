"""Decoding an image file to the RGB pixels that a person would see."""

from pathlib import Path

from PIL import Image


def decode_image(path: Path) -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")
