"""A local web page on which people answer the checklists."""
