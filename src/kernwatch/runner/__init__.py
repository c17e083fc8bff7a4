"""Building, checking and timing kernels. Nothing here knows of a store."""
