"""MuJoCo as a pure operator, and the environments that are built on it."""
