"""What a run leaves on disk, and reading it back: files, formats and their migrations."""
