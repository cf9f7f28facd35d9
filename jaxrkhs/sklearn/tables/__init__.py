"""Cells as people type them: what a column holds, and its numbers, dates or levels."""
