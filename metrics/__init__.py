"""Every Prometheus series, declared once."""
