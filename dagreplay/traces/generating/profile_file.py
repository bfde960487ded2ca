"""A profile as a TOML file, to read, edit and share."""

from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path

import attrs

from dagreplay.support.basics import as_stored
from dagreplay.support.toml_file import read_toml
from dagreplay.traces.generating.profile import Profile
from graphcore.declaring import declarations
from graphcore.errors import InputError
from graphcore.wording import option

_OPENING = "# A dagreplay profile. Pass it to dagreplay generate, or to any command in place of a trace.\n"


def read_profile(path: Path, name: str) -> Profile:
    """`name` is the file as the user knows it. A key that it lacks has its default."""
    keys = read_toml(path, name, example='plays = 500 or turns = "p50=30 p90=120"')
    if not keys:
        raise InputError(f"{name}: the profile is empty. Check that it was saved.")
    known = list(attrs.fields_dict(Profile))
    faults = []
    for key, value in keys.items():
        if key not in known:
            near = get_close_matches(key.lower(), known, n=1, cutoff=0.7)
            remedy = f"Did you mean {near[0]!r}?" if near else "dagreplay generate --help lists the keys."
            faults.append(f"{name}: a profile has no key {key!r}. {remedy}")
            continue
        try:
            Profile(**{key: value})
        except InputError as error:
            faults.append(f"{name}: {str(error).replace(option(key), key, 1)}")
    if faults:
        raise InputError(*faults)
    return Profile(**keys)


def profile_text(profile: Profile) -> str:
    """Every key that has an effect, so that the file does not depend on defaults."""
    import tomlkit  # Every reader of traces imports this module.

    unused, entries = profile.unused_keys(), [_OPENING]
    for field, declaration in declarations(Profile):
        if field.name not in unused:
            value = getattr(profile, field.name)
            if isinstance(value, Mapping):
                value = " ".join(f"{term}={number}" for term, number in value.items())
            meaning = declaration.help.partition(" [default")[0]
            entries.append(f"# {meaning}\n{tomlkit.dumps({field.name: as_stored(value)})}")
    return "\n".join(entries)
