"""A diagnosed run as text, JSON or a page."""
