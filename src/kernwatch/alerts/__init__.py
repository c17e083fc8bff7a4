"""Alerts: from the changes in a history to what people are shown, and their decisions."""
