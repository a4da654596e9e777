"""A model's own URL, and the envelopes of KServe, Vertex AI and SageMaker."""
