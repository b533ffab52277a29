from support.fixtures import family, k3, model, source  # noqa: F401
