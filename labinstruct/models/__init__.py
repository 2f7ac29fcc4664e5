"""Image-to-video models: the stock pipelines, and what training needs of them."""
