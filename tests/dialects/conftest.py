from support.fixtures import family, model, source  # noqa: F401
