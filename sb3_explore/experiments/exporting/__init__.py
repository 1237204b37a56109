"""A trained agent as a file that plays without this package."""
