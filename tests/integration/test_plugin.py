"""The pytest fixtures, in a project of a user's own."""

import subprocess
import sys


def test_the_fixtures_give_a_harness_and_a_vhost_for_each_test(write, node):
    # The manual's page on testing boots the fixture's own node.
    write(
        "conftest.py",
        f"""
        import pytest
        from twopool.devbroker.node import Endpoint

        @pytest.fixture(scope="session")
        def twopool_node():
            return Endpoint({node.port}, {node.management_port}, None)
        """,
    )
    write(
        "test_shop.py",
        """
        import asyncio

        import pytest

        from twopool import App, Config, Unroutable

        def shop(seen):
            app = App(Config(namespace="shop", routes={"emails": {}}))
            app.handler("emails")(lambda message: seen.append(message.data))
            return app

        @pytest.mark.parametrize("number", [1, 2])
        def test_on_the_harness(twopool_harness, number):
            seen = []
            twopool_harness(shop(seen), patience=60).publish("emails", number)
            assert seen == [number]

        @pytest.mark.parametrize("number", [1, 2])
        def test_on_a_broker(twopool_url, number):
            seen = []
            app = shop(seen)
            with pytest.raises(Unroutable):  # nothing is left from the other test
                app.publish_sync("emails", number)

            async def main():
                async with app.running(), asyncio.timeout(60):
                    await app.publish("emails", number)
                    while not seen:
                        await asyncio.sleep(0.01)

            asyncio.run(main())
            assert seen == [number]
        """,
    )
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    assert "4 passed" in done.stdout, done.stdout


def test_the_plugin_imports_nothing_heavy_until_it_is_used():
    code = "import sys, twopool.testing.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "twopool.testing.plugin" in loaded
    assert not {"pydantic", "aio_pika", "twopool.app", "twopool.devbroker.node"} & set(loaded)
