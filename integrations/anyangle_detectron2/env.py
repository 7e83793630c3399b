"""With `DETECTRON2_ENV_MODULE=anyangle_detectron2.env`, scripts get the keys without a change to their code."""

from detectron2.config import defaults

from anyangle_detectron2._config import add_anyangle_config


def setup_environment() -> None:
    add_anyangle_config(defaults._C)
