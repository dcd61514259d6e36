"""Multi-face tracking: from a media source to a `Scan` of filtered face tracks."""
