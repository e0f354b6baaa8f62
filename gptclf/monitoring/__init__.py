"""What Prometheus is told about a store. It needs no Ray."""
