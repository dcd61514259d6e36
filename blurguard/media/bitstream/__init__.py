"""Byte-level parsers and writers for the codec and container syntax that PyAV does not expose."""
