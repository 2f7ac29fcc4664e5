"""A run's folder, and what is read from it: results by name, the report and the export."""
