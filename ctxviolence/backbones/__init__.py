"""Networks that compute a clip's embedding."""
