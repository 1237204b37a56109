"""One run: building its model, training it, its folder, and judging its agents."""
