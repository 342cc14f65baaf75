"""A canvas and a palette for the shipped environments' pictures."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from trl_agents._envs.pure.env import Frame

Point = tuple[float, float]

PAPER, SHADE, GREY, INK = "#faf8f3", "#e9e5da", "#a9adb3", "#2f3846"
BLUE, ORANGE, GREEN, RED = "#3b78c3", "#ee9b3a", "#43a47a", "#d9534f"

_OVERSAMPLING = 3  # Pillow draws hard edges, which shrinking smooths


class Canvas:
    """Takes places and lengths in the task's own units, with y upwards."""

    def __init__(self, pixels: tuple[int, int], width: float, centre: Point = (0, 0)) -> None:
        size = pixels[0] * _OVERSAMPLING, pixels[1] * _OVERSAMPLING
        self._image = Image.new("RGB", size, PAPER)
        self._pen = ImageDraw.Draw(self._image)
        self._scale, self._centre = size[0] / width, centre

    def disc(self, centre: Point, radius: float, colour: str) -> None:
        x, y = self._pixel(centre)
        reach = radius * self._scale
        self._pen.ellipse((x - reach, y - reach, x + reach, y + reach), colour)

    def line(self, start: Point, end: Point, width: float, colour: str) -> None:
        """A line with round ends."""
        self._pen.line([self._pixel(start), self._pixel(end)], colour, round(width * self._scale))
        self.disc(start, width / 2, colour)
        self.disc(end, width / 2, colour)

    def polygon(self, corners: Sequence[Point], colour: str) -> None:
        self._pen.polygon([self._pixel(corner) for corner in corners], colour)

    def box(self, lower_left: Point, upper_right: Point, colour: str, rounding: float = 0) -> None:
        (left, bottom), (right, top) = self._pixel(lower_left), self._pixel(upper_right)
        corners = round(left), round(top), round(right), round(bottom)
        self._pen.rounded_rectangle(corners, round(rounding * self._scale), colour)

    def hinge(self, centre: Point, radius: float) -> None:
        self.disc(centre, radius, INK)
        self.disc(centre, radius * 0.4, PAPER)

    def frame(self) -> Frame:
        return np.array(self._image.reduce(_OVERSAMPLING))

    def _pixel(self, point: Point) -> Point:
        return (
            self._image.width / 2 + (point[0] - self._centre[0]) * self._scale,
            self._image.height / 2 - (point[1] - self._centre[1]) * self._scale,
        )


def moved(start: Point, angle: float, distance: float) -> Point:
    """The point at `distance` from `start`. Angles run anticlockwise from straight up."""
    return start[0] - distance * math.sin(angle), start[1] + distance * math.cos(angle)
