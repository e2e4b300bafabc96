"""Reading a worker's HTTP port."""

from contextlib import closing
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families


class Probe:
    def __init__(self, port):
        self.port = port

    def get(self, path):
        """The status and the text. The status is None while nothing listens."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            try:
                connection.request("GET", path)
            except ConnectionRefusedError:
                return None, ""
            response = connection.getresponse()
            return response.status, response.read().decode()

    @property
    def ready(self):
        return self.get("/readyz")[0] == 200

    @property
    def live(self):
        return self.get("/healthz")[0] == 200

    def sum(self, name, **labels):
        """Of the samples of `twopool_NAME` that have these labels."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == f"twopool_{name}" and labels.items() <= sample.labels.items()
        )
