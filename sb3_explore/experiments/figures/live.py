"""A figure that is cheap to draw again, in a window or without one."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.image import imsave

from sb3_explore.files import replacing


class LiveFigure:
    """Text and ticks are most of the cost of drawing, so they are kept as pixels until an axis changes.

    :param live: show it in a window, where there is a display
    """

    def __init__(self, size: tuple[float, float], live: bool) -> None:
        #: The artists that change between drawings.
        self.moving: list[Artist] = []
        #: What the latest drawing spent on everything else.
        self.seconds_on_axes = 0.0
        self._background: Any = None
        self._background_key: Any = None
        self.has_window = False
        if live:
            from matplotlib import pyplot as plt

            self.figure = plt.figure(figsize=size, dpi=100)
            canvas = self.figure.canvas
            self.has_window = isinstance(canvas, FigureCanvasAgg) and canvas.required_interactive_framework is not None
            if self.has_window:
                canvas.mpl_connect("close_event", lambda _: setattr(self, "has_window", False))
                self.figure.show()
            else:
                plt.close(self.figure)
        else:
            self.figure = Figure(figsize=size, dpi=100)
        self._had_window = True

    def draw(self) -> None:
        if self._had_window and not self.has_window:
            FigureCanvasAgg(self.figure)
            self._had_window, self._background_key = False, None
        canvas: Any = self.figure.canvas
        key = [self.figure.bbox.bounds, *((axes.viewLim.bounds, axes.bbox.bounds) for axes in self.figure.axes)]
        started = time.perf_counter()
        if key != self._background_key:
            for artist in self.moving:
                artist.set_visible(False)
            FigureCanvasAgg.draw(canvas)
            self._background, self._background_key = canvas.copy_from_bbox(self.figure.bbox), key
            for artist in self.moving:
                artist.set_visible(True)
        self.seconds_on_axes = time.perf_counter() - started
        canvas.restore_region(self._background)
        for artist in self.moving:
            self.figure.draw_artist(artist)
        if self.has_window:
            canvas.blit(self.figure.bbox)

    def process_events(self) -> None:
        """Let the window answer the mouse."""
        if self.has_window:
            self.figure.canvas.flush_events()

    def save(self, path: Path) -> None:
        """Write what was last drawn."""
        canvas: Any = self.figure.canvas
        with replacing(path) as draft:
            imsave(draft, np.asarray(canvas.buffer_rgba()), pil_kwargs={"compress_level": 1})

    def close(self) -> None:
        if self.has_window:
            from matplotlib import pyplot as plt

            plt.close(self.figure)
            self.has_window = False
