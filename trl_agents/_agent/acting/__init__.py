"""From an observation to an action: in a run, as a module, and for export."""
