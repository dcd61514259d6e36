"""Re-identification: appearance similarity, tracklet linking and identity merging."""
