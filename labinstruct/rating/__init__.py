"""The page on which people answer the checklists."""
