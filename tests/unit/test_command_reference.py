from scripts.command_reference import pages


def test_the_command_reference_is_current():
    for page, text in pages().items():
        assert page.read_text() == text, "run `python -m scripts.command_reference`"
