import pytest

from mmreplay._cli import main


@pytest.fixture
def command(capsys, path, monkeypatch):
    """Run a command on the buffer, check its exit status, and return what it has printed."""
    monkeypatch.setattr("warnings.showwarning", None)  # The command sets it.

    def run(name, *arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main([name, str(path), *map(str, arguments)])
        output = capsys.readouterr()
        assert ended.value.code == status, output.err
        return output

    return run
