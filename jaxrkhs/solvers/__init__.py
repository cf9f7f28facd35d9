"""From a problem to its optimum. docs/architecture.md has a map of this folder."""
