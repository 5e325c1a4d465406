"""What we know of other libraries' insides, one library a file. None is imported from here."""
