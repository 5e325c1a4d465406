"""Sound runs that could pass for diverged ones. They must end as they do with no rewind."""
