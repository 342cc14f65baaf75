"""What users do with agents and finished runs."""
