"""For MkDocs: the README is the site's first page."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    text = Path(config.config_file_path).with_name("README.md").read_text()
    files.append(File.generated(config, "index.md", content=text.replace("](docs/", "](")))
    return files
