"""Reports and measurements, as plain data."""
