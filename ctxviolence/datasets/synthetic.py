"""Generates two tiny synthetic datasets of sprites that walk past each other or collide."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from ctxviolence.support.arrays import UInt8Image
from ctxviolence.video.writer import write_video

_FRAME_SIZE = (320, 256)
_FRAME_COUNT = 16
# Outlines of two pedestrians in bus.jpg, a photograph that comes with ultralytics.
_OUTLINES = (
    "105,402 140,402 148,450 178,478 192,560 186,660 200,760 216,860 245,878 240,900 180,900 "
    "150,770 118,800 100,870 112,900 60,896 52,850 88,750 80,670 56,640 54,520 80,470 102,455",
    "262,408 294,408 302,460 332,480 342,560 322,600 322,700 296,800 296,856 240,858 246,810 "
    "252,720 238,640 226,560 234,485 262,465",
)
_SCENES = {
    "synthetic-street": ((150, 180, 215), (115, 112, 108)),
    "synthetic-hall": ((225, 205, 165), (150, 100, 60)),
}


def write_synthetic_datasets(directory: Path, clips_per_class: int = 8) -> list[Path]:
    """Write the datasets under `directory`, keeping any existing clips."""
    sprites = _load_sprites()
    for scene, (name, colors) in enumerate(_SCENES.items()):
        for violent, label in enumerate(("non-violent", "violent")):
            for number in range(1, clips_per_class + 1):
                path = directory / name / label / f"{number}.mp4"
                if not path.exists():
                    rng = np.random.default_rng([scene, violent, number])
                    background = _draw_background(colors, rng)
                    write_video(path, _render_frames(background, sprites, bool(violent), rng))
    return [directory / name for name in _SCENES]


def _load_sprites() -> list[Image.Image]:
    package = importlib.util.find_spec("ultralytics")  # importing it would be slow
    assert package is not None and package.origin is not None
    sprites = []
    for outline in _OUTLINES:
        sprite = Image.open(Path(package.origin).with_name("assets") / "bus.jpg").convert("RGB")
        alpha_mask = Image.new("L", sprite.size)
        ImageDraw.Draw(alpha_mask).polygon([int(n) for n in outline.replace(",", " ").split()], 255)
        sprite.putalpha(alpha_mask.filter(ImageFilter.GaussianBlur(2)))
        sprites.append(sprite.crop(alpha_mask.getbbox()))
    return sprites


def _draw_background(colors: tuple[tuple[int, ...], ...], rng: np.random.Generator) -> Image.Image:
    wall, floor = (tuple(int(c + rng.integers(-20, 20)) for c in color) for color in colors)
    image = Image.new("RGB", _FRAME_SIZE, wall)
    draw = ImageDraw.Draw(image)
    horizon = int(rng.integers(130, 170))
    for left in range(int(rng.integers(-40, 0)), _FRAME_SIZE[0], 70):
        shade = tuple(int(c * rng.uniform(0.75, 0.9)) for c in wall)
        draw.rectangle((left, int(rng.integers(20, 80)), left + 50, horizon), shade)
    draw.rectangle((0, horizon, *_FRAME_SIZE), floor)
    return image


def _render_frames(
    background: Image.Image, sprites: list[Image.Image], violent: bool, rng: np.random.Generator
) -> Iterator[UInt8Image]:
    center_x = rng.uniform(140, 180)
    height = int(rng.integers(165, 200))
    scaled_sprites = [ImageOps.contain(sprites[i], (height, height)) for i in rng.permutation(2)]
    speed = rng.uniform(3.5, 5)
    phases = rng.uniform(0, 6, 2)
    for frame_index in range(_FRAME_COUNT):
        image = background.copy()
        for side, sprite, phase in zip((-1, 1), scaled_sprites, phases, strict=True):
            swing = np.sin(frame_index * 0.9 + phase)
            if violent:
                distance = max(45 - 3 * speed * frame_index, 18) + 6 * swing
                angle = side * 14 + 14 * swing
            else:
                distance = 50 - speed * frame_index
                angle = 2 * swing
            rotated = sprite.rotate(angle, Image.Resampling.BILINEAR, expand=True)
            left = round(center_x + side * distance - rotated.width / 2)
            image.paste(rotated, (left, 236 + 6 * side - rotated.height), rotated)
        yield np.asarray(image)
