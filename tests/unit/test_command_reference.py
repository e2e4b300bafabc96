from scripts.command_reference import PAGE, reference


def test_the_command_reference_is_current():
    assert PAGE.read_text() == reference(), "run `python -m scripts.command_reference`"
