import pytest

from rollwise.config.schema import DataSettings, Source
from rollwise.data.dataset import load_data


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads sources from an empty working folder. Text is a source's name; anything else is data from Python."""
    monkeypatch.chdir(tmp_path)

    def _load(*sources, hold_out=False, eval=None, supervised=False, sees_images=None, **settings):
        given = {}

        def entry(source):
            if isinstance(source, Source | str):
                return source if isinstance(source, Source) else Source(source=source)
            name = f"<python{len(given) or ''}>"
            given[name] = source
            return Source(source=name)

        train, held = [entry(source) for source in sources], eval and [entry(source) for source in eval]
        return load_data(
            DataSettings(train=train, eval=held, **settings),
            hold_out=hold_out,
            given=given,
            supervised=supervised,
            sees_images=sees_images,
        )

    return _load


@pytest.fixture
def read(load, tmp_path):
    """Writes a file and loads it."""

    def _read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load(name, **settings)

    return _read
