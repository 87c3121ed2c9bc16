"""A photo with some of its people highlighted, for the labeller. Pillow draws it in milliseconds,
where matplotlib would make each click wait."""

import io
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from socrel_kit.data.photos import Size, read_photo
from socrel_kit.data.scenes import Box, normalise_boxes
from socrel_kit.inference.colours import fill_colour, text_colour

WIDTH, HEIGHT = 900, 440  # the most pixels of the photo
BADGE = 24  # the side of a person's number, which stands above their box


def read_small(path: Path) -> tuple[Image.Image, Size]:
    """The photo scaled to fit the labeller, and its full size."""
    photo, size = read_photo(path, min_edge=HEIGHT)
    scale = min(WIDTH / photo.width, (HEIGHT - BADGE) / photo.height)
    width, height = (max(1, round(scale * x)) for x in photo.size)
    return photo.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=2), size


def draw_highlighted(
    photo: Image.Image, size: Size, people: Mapping[Box, str], highlighted: Collection[Box]
) -> bytes:
    """A JPEG in which everything outside the highlighted boxes is dimmed."""
    scaled = (normalise_boxes(list(people), size) * np.tile(photo.size, 2)).round().astype(int)
    canvas = Image.new("RGB", (photo.width, photo.height + BADGE), "#444444")
    canvas.paste(photo.point(lambda value: 0.55 * value), (0, BADGE))
    boxes = [(n, box in highlighted, *x) for n, (box, x) in enumerate(zip(people, scaled.tolist()))]
    boxes = [(n, on, x1, y1, max(x1, x2), max(y1, y2)) for n, on, x1, y1, x2, y2 in boxes]
    for _, is_highlighted, x1, y1, x2, y2 in boxes:
        if is_highlighted:
            canvas.paste(photo.crop((x1, y1, x2, y2)), (x1, y1 + BADGE))
    draw, font, names = ImageDraw.Draw(canvas), ImageFont.load_default(17), list(people.values())
    for n, is_highlighted, x1, y1, x2, y2 in sorted(boxes, key=lambda x: x[1]):  # highlighted last
        fill, ink = (fill_colour(n), text_colour(n)) if is_highlighted else ("#cccccc", "black")
        outline = x1 - 2, y1 + BADGE - 2, x2 + 2, y2 + BADGE + 2  # so as not to hide a small person
        draw.rectangle(outline, outline=fill, width=3 if is_highlighted else 1)
        width = max(BADGE, font.getlength(names[n]) + 8)
        draw.rectangle((x1, y1, x1 + width, y1 + BADGE), fill=fill)
        draw.text((x1 + width / 2, y1 + BADGE / 2), names[n], fill=ink, font=font, anchor="mm")
    content = io.BytesIO()
    canvas.save(content, "JPEG", quality=88)
    return content.getvalue()
