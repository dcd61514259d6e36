"""Known people for `--keep` and `--hide`: enrollment, the cast store, matching, actor detection."""
