"""Show an exporter a model with made-up weights, and keep its graphs without them."""
