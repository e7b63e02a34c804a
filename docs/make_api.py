"""Write api.md from the docstrings."""

import importlib
import inspect
import pathlib
import re
import textwrap

MODULES = ["", ".kernels", ".solvers", ".sklearn", ".numpyro", ".plot"]
ENTRY = re.compile(r"^    (\w+): ", re.MULTILINE)


def signature(item):
    parameters = inspect.signature(item).parameters.values()
    bare = [p.replace(annotation=inspect.Parameter.empty) for p in parameters]
    return str(inspect.Signature(bare))


def describe(name, item):
    text = ENTRY.sub(r"- `\1`: ", inspect.cleandoc(item.__doc__))
    text = re.sub(r"^(Args|Attributes|Returns):\n", r"\1:\n\n", text, flags=re.MULTILINE)
    text = re.sub(r"^ {4}(?! )", "", text, flags=re.MULTILINE).replace("\n        ", "\n  ")
    call = textwrap.fill(name + signature(item), 100, subsequent_indent="    ")
    return f"### {name}\n\n```text\n{call}\n```\n\n{text}\n"


def reference():
    parts = ["# API reference\n"]
    for suffix in MODULES:
        module = importlib.import_module("jaxcond" + suffix)
        own = [
            k for k, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        names = getattr(module, "__all__", [name for name in own if not name.startswith("_")])
        parts.append(f"## {module.__name__}\n")
        parts += [
            describe(name, getattr(module, name))
            for name in names
            if callable(getattr(module, name))
        ]
    return "\n".join(parts)


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(reference())
