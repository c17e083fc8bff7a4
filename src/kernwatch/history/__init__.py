"""Read-only questions about a store. Commands, pages and reports all ask them here."""
