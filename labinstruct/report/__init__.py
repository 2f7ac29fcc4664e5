"""Show results as tables in several text formats, and as HTML pages."""
