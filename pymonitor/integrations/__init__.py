"""Each module here imports the trainer that it is named for."""
