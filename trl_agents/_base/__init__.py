"""What every layer shares: errors, names of the form module:object, and how processes start."""
