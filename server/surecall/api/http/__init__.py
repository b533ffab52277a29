"""Request bodies, error responses, server-sent events and the OpenAPI document."""
