"""The SageMaker backend: one request is built, checked and sent, and then watched."""
