"""Removal of people from frames, by reconstructing the background from other frames."""
