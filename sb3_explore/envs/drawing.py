"""Pictures for ``render_mode="rgb_array"``, which SB3 asks of every environment that it makes."""

import numpy as np

WATER, AGENT = (20, 70, 130), (255, 255, 255)
WIDTH = 300  # pixels, or one a cell if there are more cells


def draw_grid(one_hot: np.ndarray) -> np.ndarray:
    """Return an RGB image of a [rows, columns] grid, with the agent where it is 1."""
    cell = max(WIDTH // one_hot.shape[1], 1)
    return np.array([WATER, AGENT], np.uint8)[one_hot.astype(int)].repeat(cell, axis=0).repeat(cell, axis=1)
