import shlex
import tomllib

import pytest

from tests.support.commands import ROOT
from twopool import ConfigError
from twopool.extras import needs_extra

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_names_the_command_that_installs_it(extra):
    with pytest.raises(ConfigError) as error, needs_extra(extra, "this"):
        raise ModuleNotFoundError
    text, command = str(error.value).split(": ")
    assert text == f"this needs the {extra} extra"
    assert shlex.split(command) == ["pip", "install", *EXTRAS[extra]]
