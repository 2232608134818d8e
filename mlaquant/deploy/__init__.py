"""Getting a checkpoint into service: splitting, renaming and checking it."""
