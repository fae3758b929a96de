"""Tables of numbers as a model's inputs."""
