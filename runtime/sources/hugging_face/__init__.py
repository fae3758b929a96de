"""Models from the Hugging Face hub, each with the inputs and outputs of its task."""
