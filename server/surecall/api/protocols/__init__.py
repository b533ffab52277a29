"""Request parsers and response serializers for each wire protocol."""
