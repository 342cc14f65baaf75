"""The shipped pure environments, written from their tasks' equations."""
