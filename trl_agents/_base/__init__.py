"""What every layer shares: errors, module:object names, text files and worker processes."""
