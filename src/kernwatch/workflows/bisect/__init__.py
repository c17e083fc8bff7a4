"""Finding the release or commit at which one kernel changed. See docs/reference/bisect.md."""
