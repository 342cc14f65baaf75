"""The command line: parsing and printing only. Torch is imported once a command has parsed."""
