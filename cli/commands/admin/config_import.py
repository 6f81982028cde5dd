"""The `config import` command, which converts a kube-scheduler configuration to shardsched's profile sections."""

from argparse import Namespace
from collections.abc import Iterator

from shardsched.adapters.kubernetes.config_import import KINDS, kind_of, translate
from shardsched.cli.files.formats.documents import read_documents
from shardsched.cli.files.formats.input_file import InputFile, ParsedDocument, read_input_file
from shardsched.cli.views import messages
from shardsched.cli.views.messages import Exit, escape_unprintable
from shardsched.cli.views.output import print_json
from shardsched.model.errors import InvalidInput


def import_config(args: Namespace) -> int:
    file = read_input_file(args.file)
    configurations = list(_find_configurations(file))
    if len(configurations) != 1:
        expected = f"{KINDS[0]} or {KINDS[1]}, alone or inside a ConfigMap"
        raise InvalidInput(f"{file.name} must contain one {expected}, but contains {len(configurations) or 'none'}")
    [(source, document)] = configurations
    try:
        imported = translate(document.value, from_yaml=document.from_yaml)
    except InvalidInput as error:
        raise source.error_at(document.line_of(error.path), error) from None
    errors = (InvalidInput(reason, path) for path, reason in imported.omissions)
    omissions = sorted((document.line_of(error.path) if error.path else 0, str(error)) for error in errors)
    if args.format == "json":
        print_json({"section": name, "options": options} for name, options in imported.sections.items())
        print_json({"line": line or None, "not_carried_over": text} for line, text in omissions)
        return Exit.DONE
    notes = [escape_unprintable(f"line {line}: {text}" if line else text) for line, text in omissions]
    lines = [f"# Translated from {escape_unprintable(source.name)}.{' Not carried over:' if notes else ''}"]
    lines += [f"# - {note}" for note in notes]
    for name, options in imported.sections.items():
        lines += ["", f"[{name}]", *(f"{key} = {text.replace('$', '$$')}".rstrip() for key, text in options.items())]
    print("\n".join(lines))
    if notes:
        messages.warn("not everything was carried over; the output's first comment lists the differences")
    return Exit.DONE


def _find_configurations(source: InputFile) -> Iterator[tuple[InputFile, ParsedDocument]]:
    """Yield each kube-scheduler configuration in the file, with the file or the ConfigMap entry that contains it."""
    for document in read_documents(source):
        if (kind := kind_of(document.value)) in KINDS:
            yield source, document
        elif kind == "ConfigMap" and isinstance(data := document.value.get("data"), dict):
            for key, text in data.items():
                # Other entries may not be YAML at all, so parse only those that look like a scheduler's configuration.
                if isinstance(text, str) and any(word in text for word in (*KINDS, "predicates", "priorities")):
                    entry = InputFile(f"{source.name}, entry {key}", text)
                    yield from ((entry, inner) for inner in read_documents(entry) if kind_of(inner.value) in KINDS)
