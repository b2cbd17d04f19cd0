"""Draws the pictures for the tutorial on images. Run `python draw_parcels.py`, which writes the folder `parcels`.

Each picture shows a parcel's sticker: one coloured shape. A made-up rule sends the parcel to a dock by the sticker's
colour. The shape, its size, its place and the background are random, and say nothing about the dock.
"""

import csv
import random
from pathlib import Path

from PIL import Image, ImageDraw

FOLDER = Path("parcels")
QUESTION = "Which dock does this parcel go to?"
# The sticker's colour for each answer, as (red, green, blue).
COLOURS = {
    "Red, so Cherry Dock.": (215, 40, 40),
    "Green, so Forest Dock.": (40, 160, 60),
    "Blue, so Ocean Dock.": (40, 80, 215),
    "Yellow, so Lemon Dock.": (235, 205, 35),
}
PICTURES_PER_DOCK = {"train": 8, "test": 2}
SIDE = 256  # A picture's width and height, in pixels.


def draw(colour: tuple[int, int, int], rng: random.Random) -> Image.Image:
    grey = rng.randint(215, 255)
    picture = Image.new("RGB", (SIDE, SIDE), (grey, grey, grey))
    radius = rng.randint(50, 90)
    circle = (rng.randint(radius, SIDE - radius), rng.randint(radius, SIDE - radius), radius)
    shade = tuple(channel + rng.randint(-20, 20) for channel in colour)
    corners = rng.choice([3, 4, 6, 60])  # A polygon with 60 corners looks like a circle.
    ImageDraw.Draw(picture).regular_polygon(circle, corners, rotation=rng.randrange(360), fill=shade)
    return picture


def write_table(name: str, images: list[str], answers: list[str]) -> None:
    with (FOLDER / f"{name}.csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["image", "question", "answer"])
        table.writerows([image, QUESTION, answer] for image, answer in zip(images, answers, strict=True))
    print(f"{FOLDER / name}.csv has {len(images)} rows.")


def main() -> None:
    rng = random.Random(0)
    (FOLDER / "pictures").mkdir(parents=True, exist_ok=True)
    for split, count in PICTURES_PER_DOCK.items():
        answers = list(COLOURS) * count
        images = [f"pictures/{split}-{number}.png" for number in range(len(answers))]
        for image, answer in zip(images, answers, strict=True):
            draw(COLOURS[answer], rng).save(FOLDER / image)
        write_table(split, images, answers)
        if split == "test":  # Neighbouring rows have different answers, so this gives every row a wrong picture.
            write_table("shuffled", images[1:] + images[:1], answers)


if __name__ == "__main__":
    main()
