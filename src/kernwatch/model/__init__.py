"""Plain data types. Needs only the standard library."""
