"""Reading `--data` and `--labels`, and turning the data into batches of model inputs."""
