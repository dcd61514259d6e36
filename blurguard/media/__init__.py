"""Video and photo I/O. No other package uses PyAV or Pillow."""
