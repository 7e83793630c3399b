"""The `anyangle` command."""


def main() -> None:
    try:
        from anyangle_cli._app import app

        app(prog_name="anyangle")
    except ModuleNotFoundError as error:
        raise SystemExit(f'anyangle: {error}. The command needs its extra: pip install ".[cli]"') from None
