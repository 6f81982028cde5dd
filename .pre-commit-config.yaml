# The hooks run through tox, so they use the same versions as CI.
default_install_hook_types: [pre-commit, pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff
        entry: tools/test -e lint
        language: system
        types: [python]
        pass_filenames: false
      - id: types
        name: mypy and import rules
        entry: tools/test -e types
        language: system
        types: [python]
        pass_filenames: false
        stages: [pre-push]
