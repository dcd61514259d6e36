"""Redaction of frames by a plan: mask timeline, occlusion handling, styles and compositing."""
