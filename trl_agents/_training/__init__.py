"""A whole run as pure functions of one state: collect, remember, learn."""
