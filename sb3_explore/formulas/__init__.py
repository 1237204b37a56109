"""The mathematics, as pure functions of NumPy arrays."""
