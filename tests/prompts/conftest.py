from support.fixtures import family, model  # noqa: F401
