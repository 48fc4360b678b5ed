from fedcl import load_scenario

SOURCE = """
from fedcl.data import Source

class Sites(Source):
    def implied(self):
        return {"clients": {"partition": "shards"}, "tasks": "permuted"}
"""


def test_a_source_supplies_only_the_keys_that_are_not_set(write):
    write(SOURCE, "own.py")
    path = write("data: own:Sites\nclients: {count: 3}\ntasks: {count: 2}")
    scenario = load_scenario(path)
    assert (scenario.clients.partition.kind, scenario.clients.count) == ("shards", 3)
    assert (scenario.tasks.kind, scenario.tasks.count) == ("permuted", 2)
    scenario = load_scenario(path, overrides=["clients.partition=iid", "tasks=split"])
    assert (scenario.clients.partition.kind, scenario.tasks.kind) == ("iid", "split")
