"""SageMaker: model archives, endpoints and batch jobs."""
