"""Sound runs, which a guard must not harm. Each file has one kind."""
