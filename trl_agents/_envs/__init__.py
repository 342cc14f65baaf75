"""What an environment is to us: its spaces, and how to make one."""
