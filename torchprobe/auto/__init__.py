"""Steps and phases found in loops that do not mark them."""
