"""Tasks and checklists, and the data folders that hold them."""
